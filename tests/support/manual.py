"""Reading the manual's pages, and typing their commands into a shell."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
README, FIRST_RUN = ROOT / "README.md", ROOT / "docs/getting-started.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text("utf-8")) if kind == language]


def commands(page):
    """The lines of a page's `sh` blocks. One that ends in a backslash goes on."""
    return re.split(r"(?<!\\)\n", "".join(blocks(page, "sh")).strip())


class Terminal:
    """Runs commands in `folder`, each with the variables that the last one left."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self._variables = os.environ | {name: str(value) for name, value in variables.items()}

    def run(self, command):
        """Returns the command's stdout."""
        script = f"{command}\nstatus=$?; printf '\\0\\0'; env -0; exit $status"
        with self._shell(script, stderr=subprocess.PIPE) as shell:
            output, errors = shell.communicate()
        printed, _, variables = output.rpartition("\0\0")
        assert shell.returncode == 0, f"{command}\n{printed}{errors}"
        self._variables = dict(line.split("=", 1) for line in variables.split("\0")[:-1])
        return printed

    def start(self, command):
        """Returns the running command, with its stdout piped."""
        return self._shell(f"exec {command}")

    def _shell(self, script, **options):
        return subprocess.Popen(
            ["sh", "-c", script],
            cwd=self.folder,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )
