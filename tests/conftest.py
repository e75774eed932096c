import os
import signal
from pathlib import Path

import pytest

# Tests run side by side, so threads in BLAS or the compiler would only starve the emulators.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# lavapipe keeps its memory in files there, or else on disk.
os.environ.setdefault("XDG_RUNTIME_DIR", "/dev/shm")
# .ci/install puts a recent lavapipe there.
if (_lavapipe := Path(__file__).parents[1] / "build/lavapipe").is_dir():
    os.environ.setdefault("SKDEPLOY_LAVAPIPE", str(_lavapipe))
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr}"
    return report
