"""The board's chat templates and JSON through template_checks.c, beside the host's."""

import json
import os
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

from skdeploy.boards.runtime.portable import C_FLAGS, SOURCE_FOLDER
from skdeploy.deploy.text.messages import read_messages
from skdeploy.deploy.text.tables.template import fixed_clock
from skdeploy.deploy.text.tools import check_tools
from skdeploy.export.errors import SkdeployError
from tests.boards.runtime.library import FLAGS, SANITIZER_OPTIONS
from tests.support.bundles import shared_file
from tests.support.needs import need

CLOCK = fixed_clock(1770091506)  # as in template_checks.c

SOURCES = [
    Path(__file__).with_name("template_checks.c"),
    *(SOURCE_FOLDER / f"{name}.c" for name in ("base", "text/json", "text/json_text")),
    SOURCE_FOLDER / "text/characters.c",
    *SOURCE_FOLDER.glob("text/template/*.c"),
]


def _compile_sanitized(path):
    failing = [Path(__file__).with_name("failing_allocations.c")]
    failing += ["-Wl,--wrap=calloc,--wrap=realloc,--wrap=mmap64"]
    flags = [*C_FLAGS, *FLAGS["address"], "-O0", "-Werror", "-I", SOURCE_FOLDER]
    subprocess.run(["cc", *flags, *SOURCES, *failing, "-lm", "-o", path], check=True)


class Board:
    def __init__(self, process):
        self._process = process

    def ask(self, letter, given):
        """Returns the status, and the text or the error's message."""
        data = given if isinstance(given, bytes) else json.dumps(given).encode()
        self._process.stdin.write(letter.encode() + struct.pack("<I", len(data)) + data)
        self._process.stdin.flush()
        head = self._process.stdout.read(8)
        assert head, f"it crashed on {data[:2000]}"
        status, size = struct.unpack("<iI", head)
        return status, self._process.stdout.read(size).decode(errors="surrogateescape")

    def open(self, table):
        status, text = self.ask("T", table)
        assert status == 0, text
        return text


@contextmanager
def running_board(command=None, **environment):
    """Without a command, it runs under ASan and UBSan, and must end without a leak."""
    need("cc", "setarch")
    command = command or ["setarch", "-R", shared_file("template_checks", _compile_sanitized)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    environment = os.environ | SANITIZER_OPTIONS | environment
    with subprocess.Popen(command, env=environment, **pipes) as process:
        yield Board(process)
    assert process.returncode == 0


def on_host(prompter, request):
    """Returns the host's text, or None if it refuses the request."""
    try:
        messages, tools = read_messages(request["messages"]), check_tools(request["tools"])
        return prompter.render(messages, tools, CLOCK | request["arguments"])
    except SkdeployError:
        return None
