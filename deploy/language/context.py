"""The KV caches that a device holds for one conversation, and the runner that stands by."""

import secrets
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from shlex import quote

from ...boards.protocol import HEADER, Request
from ...export.errors import SkdeployError
from ..device.decoding import Launch, check_request, read_tokens
from ..device.deployment import Deployment
from ..device.invocation import Invocation
from ..text.prompt import common_length
from ..transport.base import Closing, LinkError
from .prefix_cache import DEFAULT_BUDGET_MB, PrefixCache

WORTH_SAVING = 16
"""Fewer tokens than this are computed sooner than another runner starts."""

_STANDBY_WORDS = len(HEADER) + 2048


@dataclass(frozen=True)
class _State:
    """A cache file on the device and the ids that it holds. With no path: the empty cache."""

    path: str | None = None
    ids: tuple[int, ...] = ()


_EMPTY = _State()


class Context(Closing):
    """Runs whole prompts, and computes only the part of each that no saved state holds.

    Saved states are an optimisation: when one cannot be written or read, the run goes on.
    """

    def __init__(
        self,
        deployment: Deployment,
        *,
        keep_turns: bool = False,
        threads: int | None = None,
        prefix_cache_mb: int = DEFAULT_BUDGET_MB,
    ) -> None:
        self.computed = 0
        """How many prompt tokens the device has had to compute so far."""
        self._deployment = deployment
        self._keep_turns = keep_turns
        self._threads = threads
        self._cache = (
            PrefixCache(deployment, budget_mb=prefix_cache_mb) if prefix_cache_mb else None
        )
        self._can_rewind = deployment.bundle.manifest.can_rewind
        self._shared = _EMPTY
        self._turns: list[_State] = []  # In scratch_dir, newest first.
        self._standby: tuple[Launch, Invocation] | None = None

    def share(self, ids: Sequence[int]) -> None:
        """Start from a prefix that other runs use too: from the prefix cache, or added to it."""
        if self._cache is None or len(ids) < WORTH_SAVING:
            return
        cached = _State(self._cache.path(ids), tuple(ids))
        self._stand_by(cached)  # The runner loads the file while its checksum is taken.
        if not self._cache.holds(ids):
            self._dismiss_standby()
            self.catch_up(ids)
            state = self._best(ids)
            if not (state.path and state.ids == cached.ids and self._cache.store(ids, state.path)):
                return
            self._keep()
        self._shared = cached

    def catch_up(self, ids: Sequence[int]) -> None:
        """Compute and save these ids, unless a saved state holds nearly all of them."""
        state = self._best(ids)
        if len(ids) - self._reusable(state, ids) < WORTH_SAVING:
            return
        try:
            list(self._run_from(state, ids, 0, ignore_stops=False, save=True))
        except LinkError:
            raise
        except SkdeployError:
            return  # If the cause is not the state file, the run that follows reports it.

    def stand_by(self, ids: Sequence[int]) -> None:
        """Start the runner for a prompt that will begin with these ids. Does not wait for it."""
        self._stand_by(self._best(ids))

    def run(
        self, ids: Sequence[int], max_tokens: int, *, ignore_stops: bool = False
    ) -> Generator[int, None, None]:
        """Yield the ids that follow a prompt."""
        state = self._best(ids[:-1])
        head_start = state is not _EMPTY or self._standby is not None
        tokens = self._run_from(state, ids, max_tokens, ignore_stops, self._keep_turns)
        try:
            first = next(tokens)
        except SkdeployError as error:
            if isinstance(error, LinkError) or not head_start:
                raise
            # The file may be gone, or the runner may have been killed while it stood by.
            self._forget(state)
            tokens = self._run_from(_EMPTY, ids, max_tokens, ignore_stops, self._keep_turns)
            first = next(tokens)
        try:
            yield first
            yield from tokens
        finally:
            tokens.close()

    def close(self) -> None:
        self._dismiss_standby()
        self._keep()

    def _run_from(
        self, state: _State, ids: Sequence[int], max_tokens: int, ignore_stops: bool, save: bool
    ) -> Generator[int, None, None]:
        bundle = self._deployment.bundle
        # A token needs the logits of the prompt's last id, which no state holds.
        past = self._reusable(state, ids[:-1])
        request = Request(
            ids[past:], max_tokens, len(state.ids), past, ignore_stops=ignore_stops, save_state=save
        )
        check_request(bundle, request)
        launch, invocation = self._runner_for(state, request)
        made: list[int] = []
        saved = False
        try:
            with invocation:
                invocation.send(request.encode(launch.words))
                self.computed += len(request.prompt)
                for token in read_tokens(bundle, invocation):
                    made.append(token)
                    yield token
            saved = save
        except SkdeployError:
            # After the last token the runner only writes its state, for which there may be no room.
            if not made or not (len(made) == max_tokens or self._stops(made[-1], request)):
                raise
        finally:
            if saved:
                self._keep(_State(launch.state_out, (*ids, *made[:-1])), base=state)
            elif launch.state_out:
                self._remove([launch.state_out])
        if max_tokens and not made:
            raise SkdeployError("The runner ended without making a token. Run `skdeploy doctor`.")

    def _stops(self, token: int, request: Request) -> bool:
        return not request.ignore_stops and token in self._deployment.bundle.manifest.stop_ids

    def _reusable(self, state: _State, ids: Sequence[int]) -> int:
        """Sliding layers overwrite old positions, so their state serves whole or not at all."""
        length = common_length(state.ids, ids)
        return length if self._can_rewind or length == len(state.ids) else 0

    def _best(self, ids: Sequence[int]) -> _State:
        # Among equals the first wins, and it has the least to load.
        states = [_EMPTY, self._shared, *self._turns]
        return max(states, key=lambda state: self._reusable(state, ids))

    def _keep(self, newest: _State | None = None, *, base: _State = _EMPTY) -> None:
        """Replace the turn states. A module that cannot rewind may need the base again."""
        kept = [newest] if newest else []
        if base in self._turns and not self._can_rewind:
            kept.append(base)
        dropped = [state.path for state in self._turns if state.path and state not in kept]
        self._turns = kept
        self._remove(dropped)

    def _forget(self, state: _State) -> None:
        self._keep()
        if self._cache and state.path and state is self._shared:
            self._cache.discard(state.ids)
            self._shared = _EMPTY

    def _remove(self, paths: Sequence[str]) -> None:
        if paths:
            with suppress(SkdeployError):  # The scratch folder goes with the connection anyway.
                self._deployment.transport.run(f"rm -f {' '.join(map(quote, paths))}")

    def _start(self, state: _State, words: int, save: bool) -> tuple[Launch, Invocation]:
        fresh_path = f"{self._deployment.scratch_dir}/state.{secrets.token_hex(6)}.npy"
        launch = Launch(words, state.path, fresh_path if save else None, threads=self._threads)
        return launch, launch.start(self._deployment)

    def _stand_by(self, state: _State) -> None:
        if self._standby is None or self._standby[0].state_in != state.path:
            self._dismiss_standby()
            self._standby = self._start(state, _STANDBY_WORDS, self._keep_turns)

    def _runner_for(self, state: _State, request: Request) -> tuple[Launch, Invocation]:
        if self._standby:
            launch, invocation = self._standby
            same_files = (
                launch.state_in == state.path and bool(launch.state_out) == request.save_state
            )
            if same_files and request.words <= launch.words:
                self._standby = None
                return launch, invocation
        self._dismiss_standby()
        return self._start(state, request.words, request.save_state)

    def _dismiss_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            standby[1].close()
