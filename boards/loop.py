"""The decode loop: a whole request, from prompt to stop token. protocol.py has its inputs."""

from collections.abc import Sequence

from ..export.graph import Graph
from ..export.shapes import Dim, DType, TensorType
from .decoder import Decoder, Run
from .host import DeviceTensor, allocate
from .kernels.builder import Var, loop_while, when
from .kernels.values import I32, INDEX, Value, as_value, maximum
from .protocol import GENERATE, HEADER, NON_FINITE, TOKEN_TRACE

REQUEST = TensorType([Dim("request")], DType.I32)
STATE = TensorType([Dim("state")])


def add_generate(decoder: Decoder, head: Graph, stop_ids: Sequence[int]) -> None:
    def generate(state: DeviceTensor, request: DeviceTensor) -> list[DeviceTensor]:
        generation = Generation(decoder, head, stop_ids, request)
        generation.restore(state)
        generation.run()
        return [generation.save(), generation.logits]

    decoder.module.add_function(GENERATE, [STATE, REQUEST], generate)


class Generation:
    """One request. Each method writes host code where it is called."""

    def __init__(
        self,
        decoder: Decoder,
        head: Graph,
        stop_ids: Sequence[int],
        request: DeviceTensor,
        context: Sequence[DeviceTensor] = (),
    ) -> None:
        self._head, self._stop_ids, self._request = head, stop_ids, request
        header = {name: request.element(at).to(INDEX) for at, name in enumerate(HEADER)}
        self._header = header
        capacity = header["past"] + header["prompt_length"] + header["max_tokens"]
        self._run = Run.empty(decoder, capacity, context)
        self._table = allocate([maximum(header["logit_rows"], 1), head.outputs[1].shape.fixed(1)])
        self._logits = Var(self._table.value)
        self._made, self._token = Var(as_value(0)), Var(as_value(0, I32))

    @property
    def logits(self) -> DeviceTensor:
        """The rows that the request asked for."""
        return self._table.holding(self._logits.value)

    def restore(self, state: DeviceTensor) -> None:
        with when(self._header["past"] > 0):
            self._run.restore(state, self._header["saved"], self._header["past"])

    def run(self) -> None:
        prompt_length = self._header["prompt_length"]
        self._choose(self._run.prefill(self._request.rows(len(HEADER), prompt_length)))
        with loop_while(self._goes_on):
            step = self._made.value - 1
            with when(step < self._header["forced_length"]):
                self._token.value = self._request.element(len(HEADER) + prompt_length + step)
            self._choose(self._run.decode(self._token.value))

    def save(self) -> DeviceTensor:
        """The cache if the request asked for it, else one word."""
        spare = allocate([as_value(1)])
        state = Var(spare.value)
        with when(self._header["save_state"] > 0):
            state.value = self._run.save().value
        return DeviceTensor.measure(state.value, spare.type)

    def _choose(self, hidden: DeviceTensor) -> None:
        token, logits = self._run.choose(self._head, hidden)
        self._token.value = token.element(0)
        with when(self._made.value < self._header["max_tokens"]):
            token.trace(TOKEN_TRACE)
        with when(self._made.value < self._header["logit_rows"]):
            self._logits.value = self.logits.with_rows(self._made.value, logits).value
        self._made.value += 1

    def _goes_on(self) -> Value:
        token, ignore_stops = self._token.value, self._header["ignore_stops"] > 0
        again = (self._made.value < self._header["max_tokens"]) & token.ne(NON_FINITE)
        for stop in self._stop_ids:
            again &= ignore_stops | token.ne(stop)
        return again
