"""A loopback proxy in front of a test board, which cuts or silences the link."""

import math
import select
import socket
import threading
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

from skdeploy.deploy.transport.link import Link
from tests.support.servers import USER

_PAUSE_SECONDS = 0.3


class Proxy:
    """Carries one connection at a time. A fault strikes once, and the next connection is sound."""

    def __init__(self, board, bytes_per_second=math.inf):
        """The rate is that of the way to the board."""
        self._rate = bytes_per_second
        self.faults = 0
        """How many have struck."""
        self._target = ("127.0.0.1", board.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.device = f"{USER}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = {"up": 0, "down": 0}
        """Bytes to the board and from it, on the latest connection."""
        self._left = {"up": math.inf, "down": math.inf}
        self._silent = False
        self._sockets = []
        self.trips = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def fail_after(self, *, up=math.inf, down=math.inf, silent=False):
        """After this many more bytes close both ends, or with `silent` leave both waiting."""
        self._silent = silent
        self._left = {"up": up, "down": down}

    def _serve(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.carried = {"up": 0, "down": 0}
                struck = self._carry({near: ("up", far), far: ("down", near)})
                if not (struck and self._silent):
                    near.close()
                    far.close()

    def _carry(self, routes):
        """Returns when the connection ends; true if a fault ended it."""
        with suppress(OSError):
            while True:
                for source in select.select(list(routes), [], [])[0]:
                    direction, sink = routes[source]
                    if not (data := source.recv(min(1 << 16, self._rate))):
                        return False
                    if direction == "up":
                        time.sleep(len(data) / self._rate)
                    if self.trips:
                        data += self.trips.note(direction, source)
                    allowed = min(len(data), self._left[direction])
                    self.carried[direction] += allowed
                    self._left[direction] -= allowed
                    sink.sendall(data[:allowed])
                    if allowed < len(data):
                        self._left = {"up": math.inf, "down": math.inf}
                        self.faults += 1
                        return True
        return False


class Trips:
    """Counts the times that the board answers the client."""

    def __init__(self):
        self.restart()

    def restart(self):
        self.count, self._last = 0, None

    def note(self, direction, source):
        """Returns all else that the source says before it pauses, as a slow link would batch it."""
        self.count += (self._last, direction) == ("up", "down")
        self._last, more = direction, b""
        while select.select([source], [], [], _PAUSE_SECONDS)[0] and (data := source.recv(1 << 16)):
            more += data
        return more


@contextmanager
def counting_round_trips(proxy):
    """Counts from the end of the login to the start of the hang-up."""
    trips, log_in, close = Trips(), Link.__init__, Link.close

    def counted(*arguments, **options):
        log_in(*arguments, **options)
        proxy.trips = trips

    def uncounted(link):
        proxy.trips = None
        close(link)

    with patch.object(Link, "__init__", counted), patch.object(Link, "close", uncounted):
        yield trips
