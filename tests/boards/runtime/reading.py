"""The board's reader of replies, under ASan and UBSan."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

from skdeploy.boards.runtime.portable import C_FLAGS, SOURCE_FOLDER
from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.tables.calls import call_settings
from tests.boards.runtime.library import FLAGS, output
from tests.support import text_cases
from tests.support.bundles import shared_file
from tests.support.needs import need

_USED = ["characters", "grammar", "json", "json_text", "patterns"]


def _compile(path):
    sources = [
        Path(__file__).with_name("reply_checks.c"),
        SOURCE_FOLDER / "base.c",
        *SOURCE_FOLDER.glob("text/calls/*.c"),
        *(SOURCE_FOLDER / f"text/{name}.c" for name in _USED),
    ]
    flags = [*C_FLAGS, *FLAGS["address"], "-O0", "-Wl,--wrap=calloc,--wrap=realloc"]
    subprocess.run(["cc", *flags, "-I", SOURCE_FOLDER, *sources, "-lm", "-o", path], check=True)


@functools.cache
def prompter(family="qwen2"):
    with tempfile.TemporaryDirectory() as folder:
        return Prompter(text_cases.write(family, Path(folder)))


def read_on_board(requests, family="qwen2"):
    """Returns a result for each request. reply_checks.c names the fields of both."""
    need("cc", "setarch")
    lines = [call_settings(prompter(family)), *({"pieces": []} | each for each in requests)]
    given = "".join(json.dumps(line) + "\n" for line in lines)
    printed = output(shared_file("reply_checks", _compile), input=given, encoding="utf-8")
    return [json.loads(line) for line in printed.split("\n")[1:-1]]
