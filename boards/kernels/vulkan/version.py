"""Corrects the SPIR-V version that each shader in a vmfb declares.

IREE writes shaders by the rules of SPIR-V 1.4 and later, and then labels each with the oldest
version that has its instructions, often 1.0. That makes it invalid, and a driver may refuse it or
crash. No compiler flag helps, because an older target has no integer dot products.
"""

import re
import struct
import zipfile
import zlib
from pathlib import Path

# The magic number, then a version from 1.0 to 1.3.
_OLD_HEADER = re.compile(rb"\x03\x02\x23\x07\x00[\x00-\x03]\x01\x00")
# Not 1.6, which would also let a driver vary the subgroup size.
_NEW_HEADER = struct.pack("<II", 0x07230203, 0x00010400)

# A vmfb is an uncompressed ZIP archive. These skip to a checksum, or to the lengths of the fields
# that follow a record.
_LOCAL_CHECKSUM, _LOCAL_LENGTHS = 14, struct.Struct("<26x2H")
_LISTED_CHECKSUM, _LISTED_LENGTHS = 16, struct.Struct("<28x3H12x")


def correct_spirv_versions(vmfb: Path) -> None:
    """Edits the file in place, since the module finds its parts by their offsets."""
    with vmfb.open("r+b") as file, zipfile.ZipFile(file) as archive:

        def end_of(record: int, lengths: struct.Struct) -> int:
            file.seek(record)
            return record + lengths.size + int(sum(lengths.unpack(file.read(lengths.size))))

        def write(offset: int, data: bytes) -> None:
            file.seek(offset)
            file.write(data)

        listed = archive.start_dir
        for member in archive.infolist():
            if member.filename.endswith("_spirv_fb.fb"):
                shader = _OLD_HEADER.sub(_NEW_HEADER, archive.read(member))
                checksum = zlib.crc32(shader).to_bytes(4, "little")
                write(end_of(member.header_offset, _LOCAL_LENGTHS), shader)
                write(member.header_offset + _LOCAL_CHECKSUM, checksum)
                write(listed + _LISTED_CHECKSUM, checksum)
            listed = end_of(listed, _LISTED_LENGTHS)
