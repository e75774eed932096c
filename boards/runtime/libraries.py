"""Cross-compiles libskd, as the Makefile beside this file builds it."""

import re
import struct
from pathlib import Path

from . import bionic
from .portable import Libc, all_sources, cache_key, compile_with_zig, zig_flags
from .store import cached_program
from .zig import SOURCE_FOLDER, compile_objects, run_zig

_SYMBOL_TABLE, _GLOBAL, _HIDDEN = 2, 1, 2


def make_variable(name: str) -> str:
    """Returns the Makefile's VERSION, SONAME or LIBS."""
    [value] = re.findall(rf"^{name} = (.*)", (SOURCE_FOLDER / "Makefile").read_text(), re.MULTILINE)
    return str(value)


def shared_library(arch: str, libc: Libc) -> Path:
    # An Android app can only carry a library whose name ends in .so.
    soname = "libskd.so" if libc == "android" else make_variable("SONAME")

    def make(library: Path) -> None:
        flags, link_flags = zig_flags(arch, libc), ["-shared", f"-Wl,-soname,{soname}"]
        if libc == "android":
            bionic.link(flags, compile_objects(flags, _sources(), library), library, *link_flags)
        else:
            compile_with_zig(flags, library, _sources(), link_flags=link_flags)

    return cached_program(cache_key(arch, libc), soname, make)


def static_library(arch: str, libc: Libc) -> Path:
    def make(library: Path) -> None:
        flags, merged = zig_flags(arch, libc), library.with_suffix(".o")
        if libc == "android":
            bionic.adapt(flags, compile_objects(flags, _sources(), library), merged)
        else:
            compile_with_zig(flags, merged, _sources(), link_flags=["-r"])
        merged.write_bytes(_with_private_names(merged.read_bytes()))
        run_zig("ar", "rcsD", library, merged)

    return cached_program(cache_key(arch, libc), "libskd.a", make)


def _sources() -> list[Path]:
    return [source for source in all_sources() if not source.is_relative_to("program")]


def _with_private_names(elf: bytes) -> bytes:
    """Puts "skd." before an object's hidden names, so that none can clash with a program's.

    The Makefile makes them local instead, which ziglang's objcopy cannot do.
    """
    data = bytearray(elf)
    is_64_bit = data[4] == 2
    # Each layout skips the fields that are not needed.
    header = struct.Struct("<40xQ10xHH" if is_64_bit else "<32xI10xHH")
    section = struct.Struct("<4xI16xQQI" if is_64_bit else "<4xI8xIII")
    symbol = struct.Struct("<IBBH16x" if is_64_bit else "<I8xBBH")
    extent, extent_at = (struct.Struct("<QQ"), 24) if is_64_bit else (struct.Struct("<II"), 16)

    first, step, count = header.unpack_from(data)
    sections = [section.unpack_from(data, first + step * index) for index in range(count)]
    _, start, size, link = next(found for found in sections if found[0] == _SYMBOL_TABLE)
    _, names_start, names_size, _ = sections[link]
    names = data[names_start : names_start + names_size]
    for at in range(start, start + size, symbol.size):
        name, kind, visibility, defined_in = symbol.unpack_from(data, at)
        if kind >> 4 == _GLOBAL and visibility & 3 == _HIDDEN and defined_in:
            struct.pack_into("<I", data, at, len(names))
            names += b"skd." + names[name : names.index(0, name) + 1]
    extent.pack_into(data, first + step * link + extent_at, len(data), len(names))
    return bytes(data + names)
