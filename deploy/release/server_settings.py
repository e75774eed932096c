"""What a user tells a server, checked before any board is reached."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

from ...export.arguments import check_argument
from ...export.errors import SkdeployError
from ..text.files import read_text

DEFAULT_LISTEN = "127.0.0.1:8080"
LONGEST_QUEUE = 100
_LONGEST_KEY_FILE = 1 << 14


class Address(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def read(cls, text: str) -> "Address":
        host, _, port = str(text).rpartition(":")
        try:
            if not (re.fullmatch(r"[0-9]{1,5}", port) and int(port) < 1 << 16):
                raise ValueError(port)
            if re.fullmatch(r"\[[^%]*\]", host):
                return cls(ipaddress.IPv6Address(host[1:-1]), int(port))
            numbers = "127.0.0.1" if host.lower() == "localhost" else host
            return cls(ipaddress.IPv4Address(numbers), int(port))
        except ValueError:
            raise SkdeployError(
                f"{text!r} is not an address such as 0.0.0.0:8080 or [::1]:8080."
            ) from None

    def __str__(self) -> str:
        return (
            f"[{self.host}]:{self.port}" if self.host.version == 6 else f"{self.host}:{self.port}"
        )


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The options of `skd serve`. An address is HOST:PORT, with localhost or a host in numbers."""

    listen: str = DEFAULT_LISTEN
    wyoming: str | None = None
    api_key_file: str | Path | None = None
    """On this computer."""
    allow_keyless: bool = False
    cors: str | Sequence[str] = ()
    queue: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            check_argument(field.name, getattr(self, field.name), field.type)

    def addresses(self) -> list[Address]:
        """Returns HTTP's, then any of Wyoming's, and refuses one that would be open by mistake."""
        http = Address.read(self.listen)
        if not (http.host.is_loopback or self.api_key_file or self.allow_keyless):
            raise SkdeployError(
                f"Anyone who can reach {http} could use the model. "
                "Give --api-key-file, or --allow-keyless."
            )
        if self.wyoming is None:
            return [http]
        wyoming = Address.read(self.wyoming)
        if not (wyoming.host.is_loopback or self.allow_keyless):
            raise SkdeployError(
                f"Wyoming has no keys, so anyone who can reach {wyoming} could use it. "
                "Give --allow-keyless."
            )
        return [http, wyoming]

    def read_key(self) -> bytes | None:
        if not self.api_key_file:
            return None
        path = Path(self.api_key_file).expanduser()
        is_small = not path.is_file() or path.stat().st_size <= _LONGEST_KEY_FILE
        if not (is_small and re.fullmatch(r"[!-~]{1,512}", key := read_text(path).strip())):
            raise SkdeployError(
                f"{path} must hold one key: 1 to 512 ASCII characters, with no space."
            )
        return key.encode()

    def other_options(self) -> list[tuple[str, str]]:
        """Returns those that mean the same wherever the server listens."""
        origins = [self.cors] if isinstance(self.cors, str) else self.cors
        for origin in origins:
            if not re.fullmatch(r"\*|[a-zA-Z][-+.a-zA-Z0-9]*://[-.:\[\]a-zA-Z0-9_]+", origin):
                raise SkdeployError(f"{origin!r} is not an origin such as https://example.com.")
        options = [("cors", origin) for origin in origins]
        for name, allowed in (("queue", range(LONGEST_QUEUE + 1)), ("threads", range(1, 1025))):
            if (count := getattr(self, name)) is None:
                continue
            if type(count) is not int or count not in allowed:
                raise SkdeployError(f"{name} must be from {allowed[0]} to {allowed[-1]}.")
            options.append((name, str(count)))
        return options
