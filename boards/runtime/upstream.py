"""Finds IREE's own `iree-run-module`, which is one file in the iree-base-runtime wheel."""

import platform
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from .store import cached_program

PACKAGE = "iree-base-runtime"
VERSION = "3.14.0"
_MEMBER = "iree/_runtime_libs/iree-run-module"
_OLDEST_GLIBC = (2, 27)
# Of the CPython 3.11 wheels. The program does not use Python, so those serve every host.
_WHEEL_SHA256 = {
    "aarch64": "ff3a3048bbefbd5f47706817f2e5f675b46e13eed4a795ad1adc8482e41bc8ef",
    "x86_64": "ab549dcd9e3a4d6c9d1993881c24137a6a02e7b921e0345416e66d6af2030472",
}


def can_run_iree_runner(arch: str, *, glibc: tuple[int, int] | None, has_libstdcxx: bool) -> bool:
    return arch in _WHEEL_SHA256 and has_libstdcxx and (glibc or (0, 0)) >= _OLDEST_GLIBC


def iree_runner(arch: str, *, progress: Progress = silent) -> Path:
    """`iree-run-module` for Linux on `arch`: the installed one, or one downloaded on first use."""
    if arch not in _WHEEL_SHA256:
        raise SkdeployError(f"IREE publishes no iree-run-module for {arch}.")
    if (sys.platform, platform.machine()) == ("linux", arch):
        return Path(str(distribution(PACKAGE).locate_file(_MEMBER)))

    def make(program: Path) -> None:
        progress(f"Downloading iree-run-module for {arch} (once)", 0, 0)
        with zipfile.ZipFile(_download_wheel(arch, program.parent)) as wheel:
            program.write_bytes(wheel.read(_MEMBER))

    return cached_program(f"iree-{arch}-{VERSION}", "iree-run-module", make)


def _download_wheel(arch: str, folder: Path) -> Path:
    """Go through pip, which knows the user's index, proxy and certificates, and checks the hash."""
    requirements = folder / "requirements.txt"
    requirements.write_text(f"{PACKAGE}=={VERSION} --hash=sha256:{_WHEEL_SHA256[arch]}\n")
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-input", "--no-deps"),
        *("--only-binary=:all:", f"--platform=manylinux_2_28_{arch}", "--python-version=3.11"),
        *("--implementation=cp", "--abi=cp311", "--require-hashes"),
        *(f"--requirement={requirements}", f"--dest={folder}"),
    ]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode != 0:
        cause = "\n".join(result.stderr.strip().splitlines()[-4:])
        raise SkdeployError(
            f"pip could not download {PACKAGE} {VERSION} for {arch}:\n{cause}\n"
            "Check the network and pip's index, or name a runner of your own in the profile."
        )
    return next(folder.glob("*.whl"))
