"""Writes an overlay as a tar archive or a Debian package, whose bytes depend on nothing else."""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import BinaryIO

from ...export.errors import SkdeployError
from .overlay import File, Link, Overlay

_AR_HEADER_BYTES = 60
_LARGEST_AR_MEMBER = 10**10 - 1


def write_tar(output: BinaryIO, overlay: Overlay, time: int) -> None:
    """Members are sorted, and root owns them. Weights hardly compress, so nothing is compressed."""
    folders = {str(parent) for path in overlay for parent in PurePosixPath(path).parents}
    # dpkg cannot read the extended headers of the default format.
    with tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in sorted({*folders, *overlay} - {"."}, key=lambda path: path.split("/")):
            member, entry = tarfile.TarInfo(f"./{path}"), overlay.get(path)
            member.mtime, member.uname, member.gname = time, "root", "root"
            if isinstance(entry, File):
                member.mode, member.size = entry.mode, entry.size
                with _open(entry) as content:
                    archive.addfile(member, content)
                continue
            if isinstance(entry, Link):
                member.type, member.mode, member.linkname = tarfile.SYMTYPE, 0o777, entry.target
            else:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member)


def write_deb(output: BinaryIO, overlay: Overlay, control: Overlay, time: int) -> None:
    output.write(b"!<arch>\n")
    with _ar_member(output, "debian-binary", time):
        output.write(b"2.0\n")
    for name, files in (("control.tar", control), ("data.tar", overlay)):
        with _ar_member(output, name, time):
            write_tar(output, files, time)


def md5_sums(overlay: Overlay) -> bytes:
    """Lists each file as `dpkg --verify` wants it."""
    files = {path: entry for path, entry in overlay.items() if isinstance(entry, File)}
    lines = []
    for path, file in sorted(files.items()):
        with _open(file) as content:
            digest = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False))
        lines.append(f"{digest.hexdigest()}  {path}\n")
    return "".join(lines).encode()


def _open(file: File) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(file.content) if isinstance(file.content, bytes) else file.content.open("rb")


@contextmanager
def _ar_member(output: BinaryIO, name: str, time: int) -> Iterator[None]:
    """The block writes an even number of bytes, and the header then gets their count."""
    start = output.tell()
    output.write(bytes(_AR_HEADER_BYTES))
    yield
    size = output.tell() - start - _AR_HEADER_BYTES
    if size > _LARGEST_AR_MEMBER:
        raise SkdeployError("A deb holds less than 10 GB. Use --format tar.")
    output.seek(start)
    output.write(f"{name:<16}{time:<12}{0:<6}{0:<6}{'100644':<8}{size:<10}`\n".encode())
    output.seek(0, os.SEEK_END)
