"""Tells a file's first bytes from raw PCM. boards/runtime/speech/formats.c does the same."""

import re

_CONTAINER = re.compile(
    rb"RIF[FX]|RF64|riff|fLaC|OggS|ID3[\2-\4]|FORM|caff|\.snd|#!AMR|\x1aE\xdf\xa3|....ftyp"
    rb"|0&\xb2u|wvpk|NIST_1A|G@[\0\x11].{185}G",
    re.DOTALL,
)
_AAC_FRAME = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_AAC_HEADER_BYTES = 7
_MPEG_FRAME = re.compile(rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xef]")
_MPEG_RATES = (44_100, 48_000, 32_000, 0)
_MPEG1_KILOBITS = {
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


def has_known_format(start: bytes) -> bool:
    """A sample can look like one frame's header, so the next frame must be in its place too."""
    return bool(_CONTAINER.match(start)) or _has_aac_frames(start) or _has_mpeg_frames(start)


def _has_aac_frames(start: bytes) -> bool:
    size = int.from_bytes(start[3:6]) >> 5 & 0x1FFF
    is_frame = bool(_AAC_FRAME.match(start)) and size > _AAC_HEADER_BYTES
    return is_frame and start.startswith(start[:3], size)


def _has_mpeg_frames(start: bytes) -> bool:
    if not _MPEG_FRAME.match(start):
        return False
    halvings, layer = min(3 - (start[1] >> 3 & 3), 2), 4 - (start[1] >> 1 & 3)
    if not (rate := _MPEG_RATES[start[2] >> 2 & 3] >> halvings):
        return False
    kilobits = (_MPEG2_KILOBITS if halvings else _MPEG1_KILOBITS[layer])[(start[2] >> 4) - 1]
    samples = 576 if halvings and layer == 3 else 1152
    return start.startswith(start[:2], samples * 125 * kilobits // rate + (start[2] >> 1 & 1))
