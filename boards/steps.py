"""The step entries, through which our runtime drives a model one call at a time.

    decode(token: i32, past: i32, exact: i32, *state, *heard)
        -> (id: 1xi32, logits: 1xVxf32, *state)
    prefill(tokens: ?xi32, past: i32, rows: i32, exact: i32, *state)
        -> (ids: ?xi32, logits: ?xVxf32, *state)
    prefill_limit(positions: i32) -> i32
    encode(samples: ?xi32, kept: i32, *heard) -> *heard

`past` counts the positions that the state holds. The state is written in place, and must have room
for the new tokens. `prefill` gives the best id and the logits after each of its last `rows` tokens,
and takes at most `prefill_limit` tokens of a prompt that ends at `positions`. Without `exact`, a
two-stage head may choose the ids, and the logits are then garbage.

A speech module has `encode` and no `prefill`. What `encode` gives is passed back to it with the
next samples, and its leading `cross` tensors to `decode`. speech_protocol.py explains `kept`.

The attributes of `decode` describe the model to the runtime; engine/model.c reads them.
"""

from collections.abc import Mapping, Sequence

from ..export.shapes import Dim, DType, TensorType
from .decoder import Decoder, Run
from .head import Head
from .host import DeviceTensor
from .kernels.values import I32, INDEX, Value, as_value
from .lower import Updated
from .protocol import STEP_VERSION

_TOKENS = TensorType([Dim("tokens")], DType.I32)


def add_steps(
    decoder: Decoder,
    head: Head,
    *,
    max_positions: int,
    stop_ids: Sequence[int],
    cross: Sequence[TensorType] = (),
    more_facts: Mapping[str, object] = {},
) -> None:
    state = [Updated(type_) for type_ in decoder.state_types]

    def decode(
        token: Value, past: Value, exact: Value, *tensors: DeviceTensor
    ) -> list[DeviceTensor]:
        run = Run(decoder, tensors[: len(state)], tensors[len(state) :], past.to(INDEX))
        return [*head.step(run, token, exact), *run.state]

    def prefill(
        tokens: DeviceTensor, past: Value, rows: Value, exact: Value, *tensors: DeviceTensor
    ) -> list[DeviceTensor]:
        run = Run(decoder, tensors, (), past.to(INDEX))
        return [
            *head.choose_last(run, run.prefill_chunk(tokens), rows.to(INDEX), exact),
            *run.state,
        ]

    def prefill_limit(positions: Value) -> list[Value]:
        return [as_value(decoder.chunk_at(positions.to(INDEX))).to(I32)]

    facts = {
        "version": STEP_VERSION,
        "vocab_size": head.vocab_size,
        "has_shortlist": int(head.quick is not None),
        "checks_drafts": int(decoder.checks_drafts),
        "max_positions": max_positions,
        "stop_ids": ",".join(map(str, stop_ids)),
        "state": ",".join(" ".join(map(str, part)) for part in decoder.state_parts),
        **more_facts,
    }
    attributes = {f"skd.{key}": str(value) for key, value in facts.items()}
    decoder.module.add_function("decode", [I32, I32, I32, *state, *cross], decode, attributes)
    if decoder.chunk > 1:
        decoder.module.add_function("prefill", [_TOKENS, I32, I32, I32, *state], prefill)
        decoder.module.add_function("prefill_limit", [I32], prefill_limit)
