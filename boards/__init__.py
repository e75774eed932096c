"""Compile traced models for a board. docs/boards.md describes the profiles."""

from typing import TYPE_CHECKING

from ..export.lazy import lazy_names

if TYPE_CHECKING:
    from .checks import Problem
    from .facts import Facts
    from .flags import compiler_flags
    from .profile import Profile, load_profile, profile_names
else:
    __getattr__ = lazy_names(
        __name__,
        {
            ".checks": ["Problem"],
            ".facts": ["Facts"],
            ".flags": ["compiler_flags"],
            ".profile": ["Profile", "load_profile", "profile_names"],
        },
    )

__all__ = [
    "Facts",
    "Problem",
    "Profile",
    "compiler_flags",
    "load_profile",
    "profile_names",
]
