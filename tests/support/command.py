"""Running the command line as a user does."""

import signal
import subprocess
import sys

SKDEPLOY = [sys.executable, "-m", "skdeploy.deploy.cli"]


def interruptible(*arguments, cwd=None):
    """The running process, with its stderr piped."""
    return subprocess.Popen(
        [*SKDEPLOY, *map(str, arguments)],
        cwd=cwd,
        stderr=subprocess.PIPE,
        text=True,
        # A shell that runs the tests in the background has told them to ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def skdeploy(*arguments, cwd=None, status=0):
    """The finished process, which must have exited with `status` and shown no traceback."""
    result = subprocess.run(
        [*SKDEPLOY, *map(str, arguments)],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr and "bug in skdeploy" not in result.stderr
    return result
