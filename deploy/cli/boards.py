"""`skdeploy boards`."""

from contextlib import suppress
from typing import Annotated

import typer

from ...boards.features import HostError
from ...boards.flags import compiler_flags
from ...boards.profile import load_profile, profile_names
from .common import JsonOption, print_json, print_table


def command(
    board: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="A profile to show in full.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the board profiles, or check and show one."""
    if board is None:
        _list_profiles(as_json)
        return
    profile = load_profile(board)
    flags = compiler_flags(profile)
    if as_json:
        print_json(profile.model_dump() | {"flags": flags})
    else:
        print(profile.to_toml(), "# The compiler's flags:", sep="\n")
        print(*(f"#   {flag}" for flag in flags), sep="\n")


def _list_profiles(as_json: bool) -> None:
    profiles = []
    for name in profile_names():
        with suppress(HostError):  # On a Mac, those for this very computer are left out.
            profiles.append(load_profile(name))
    if as_json:
        print_json({"boards": [profile.model_dump() for profile in profiles]})
        return
    rows = [
        (profile.name, "vulkan" if profile.gpu else profile.arch, profile.description)
        for profile in profiles
    ]
    print_table([("NAME", "TARGET", "DESCRIPTION"), *rows])
