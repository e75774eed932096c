"""Compiling a speech model into a module with `transcribe` and the step entries."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..export import ops
from ..export.graph import trace
from ..export.language import KVCache
from ..export.models.speech_model import SpeechModel, StreamingModel
from ..export.progress import Progress, silent
from ..export.quantize import WeightPlan
from ..export.shapes import Dim, DType, Extent, TensorType
from ..export.tensor import Tensor
from .compile import Compiled, compile_module, new_module, with_decoder_facts
from .decoder import Decoder
from .footprint import check_bindings, scratch_bytes
from .head import Head
from .host import DeviceTensor, allocate
from .kernels.builder import Var, ceil_div, loop
from .kernels.values import I32, INDEX, Value, as_value, maximum, minimum, select
from .loop import REQUEST, Generation
from .lower import Module
from .profile import Profile
from .speech_protocol import FULL_SCALE, HEADER, TRANSCRIBE
from .steps import add_steps

_SAMPLES, _FRAMES = Dim("samples"), Dim("frames")
_START, _SKIP, _RECENT = Dim("start"), Dim("skip"), Dim("recent")
_INTEGERS = TensorType([_SAMPLES], DType.I32)
_CHUNK_FRAMES = 128

Tensors = Sequence[DeviceTensor]


def compile_speech_model(
    model: SpeechModel,
    plan: WeightPlan,
    stop_ids: Sequence[int],
    profile: Profile,
    folder: Path,
    *,
    kernels: bool = True,
    external_weights: bool = False,
    progress: Progress = silent,
) -> Compiled:
    progress("Tracing", 0, 0)
    module = new_module(plan, profile, kernels=kernels)
    encoder = (
        _StreamingEncoder(module, model)
        if isinstance(model, StreamingModel)
        else _WholeEncoder(module, model)
    )

    def hidden(tokens: Tensor, cache: KVCache, *cross: Tensor) -> Tensor:
        return model.hidden(tokens, cache, model.listen_to(cross))

    def restrict(logits: Tensor, position: Extent) -> Tensor:
        return model.restrict(logits, ops.size(position).reshape(1))

    decoder = Decoder(module, model.attention, hidden, encoder.cross_types, chunked=False)
    head = Head(decoder, model.logits, restrict)

    def transcribe(request: DeviceTensor, *state: DeviceTensor) -> list[DeviceTensor]:
        header = {name: request.element(at).to(INDEX) for at, name in enumerate(HEADER)}
        decoding = request.rows(len(HEADER), header["decoding_words"])
        samples = request.rows(len(HEADER) + header["decoding_words"], header["samples"])
        cross, new_state = encoder.run(samples, state, header["kept"])
        generation = Generation(decoder, head.exact, stop_ids, decoding, cross)
        generation.run()
        return [generation.logits, *_only_if(header["save_state"] > 0, new_state)]

    widths = enumerate(state_widths(model))
    state = [TensorType([Dim(f"state {index}"), width]) for index, width in widths]
    module.add_function(TRANSCRIBE, [REQUEST, *state], transcribe)

    def encode(samples: DeviceTensor, kept: Value, *state: DeviceTensor) -> Tensors:
        cross, new_state = encoder.run(samples, state, kept.to(INDEX))
        return new_state or cross

    module.add_function("encode", [_INTEGERS, I32, *state], encode)
    add_steps(
        decoder,
        head,
        max_positions=model.max_positions,
        stop_ids=stop_ids,
        cross=encoder.cross_types,
        more_facts=_audio_facts(model) | {"cross_count": len(encoder.cross_types)},
    )
    largest = decoder.largest_extents(model.max_positions) | encoder.largest_extents
    check_bindings([encoder.graph, decoder.decode, head.exact], largest, profile)
    compiled = compile_module(
        module, profile, folder, external_weights=external_weights, progress=progress
    )
    return replace(
        with_decoder_facts(compiled, decoder, head, model.max_positions),
        cache_fixed_bytes=4 * encoder.most_frames * sum(model.cross_widths),
        scratch_bytes=scratch_bytes([encoder.graph, head.exact], largest),
        can_rewind=False,
    )


def _audio_facts(model: SpeechModel) -> dict[str, object]:
    reach, timestamps = model.usage.reach, model.usage.timestamp_ids(model.vocab_size)
    return {
        "max_samples": model.usage.max_samples,
        "heard_widths": ",".join(map(str, state_widths(model))),
        "frame_samples": reach.frame_samples if reach else 0,
        "frames_before": reach.front_end if reach else 0,
        "frames_ahead": reach.ahead if reach else 0,
        "first_timestamp": timestamps.start,
        "timestamp_end": timestamps.stop,
    }


def state_widths(model: SpeechModel) -> list[int]:
    return [*model.cross_widths, *model.recent_widths] if isinstance(model, StreamingModel) else []


class _WholeEncoder:
    """From samples to the cross cache, in one pass."""

    def __init__(self, module: Module, model: SpeechModel) -> None:
        def encode(integers: Tensor) -> list[Tensor]:
            return model.cross_cache(model.encode(_to_samples(integers)))

        self._module = module
        self.graph = module.prepare(trace(encode, _INTEGERS))
        self.largest_extents = {_SAMPLES: model.usage.max_samples}
        self.most_frames = self.graph.outputs[0].shape.fixed(0)
        self.cross_types = [output.type for output in self.graph.outputs]

    def run(self, samples: DeviceTensor, state: Tensors, kept: Value) -> tuple[Tensors, Tensors]:
        """The cross cache and the next state."""
        return self._module.call(self.graph, [samples]), []


class _StreamingEncoder:
    """Encodes a chunk at a time into the cross cache, so its scratch memory does not grow."""

    def __init__(self, module: Module, model: StreamingModel) -> None:
        def encode(integers: Tensor, *recent: Tensor) -> list[Tensor]:
            encoded, seen = model.extend(_to_samples(integers), _SKIP, recent)
            return [*model.cross_cache(encoded, _START), *seen]

        assert model.usage.reach
        self._module, self._model, self._reach = module, model, model.usage.reach
        recent = [TensorType([_RECENT, width]) for width in model.recent_widths]
        self.graph = module.prepare(trace(encode, _INTEGERS, *recent))
        self.cross_types = [TensorType([_FRAMES, width]) for width in model.cross_widths]
        reach = self._reach
        self.most_frames = -(-model.usage.max_samples // reach.frame_samples)
        self.largest_extents = {
            _SAMPLES: (reach.front_end + _CHUNK_FRAMES + reach.ahead) * reach.frame_samples,
            _SKIP: reach.front_end,
            _START: 0,
            _RECENT: reach.back,
            _FRAMES: self.most_frames,
        }

    def run(self, samples: DeviceTensor, state: Tensors, kept: Value) -> tuple[Tensors, Tensors]:
        """The cross cache and the next state."""
        model, reach = self._model, self._reach
        first = kept - minimum(kept, reach.front_end)
        frames = first + ceil_div(samples.extents[0], reach.frame_samples)
        # The latest rows of a layer's keys begin with those that the next chunk attends to.
        latest, count = max(reach.back + reach.ahead, 1), len(model.cross_widths)
        cross = [allocate([frames, width]) for width in model.cross_widths]
        recent = [allocate([as_value(latest), width]) for width in model.recent_widths]
        buffers = [*cross, *recent]
        given = [kept] * count + [minimum(kept, reach.back)] * len(recent)
        variables = [
            Var(buffer.with_rows(0, part.rows(0, rows)).value)
            for buffer, part, rows in zip(buffers, state, given, strict=True)
        ]

        def current() -> list[DeviceTensor]:
            return [x.holding(var.value) for x, var in zip(buffers, variables, strict=True)]

        # A chunk ends with `ahead` more frames, which the next one encodes again.
        for start in loop(
            kept, maximum(frames, kept + reach.ahead + 1) - reach.ahead, _CHUNK_FRAMES
        ):
            results = self._encode_chunk(samples, first, start, current()[count:])
            for index, (buffer, rows) in enumerate(zip(current(), results, strict=True)):
                at, rows = (start, rows) if index < count else (0, _last_rows(rows, latest))
                variables[index].value = buffer.with_rows(at, rows).value
        cross, recent = current()[:count], current()[count:]
        return cross, [*cross, *(part.rows(0, minimum(frames, latest)) for part in recent)]

    def _encode_chunk(
        self, samples: DeviceTensor, first: Value, start: Value, recent: Tensors
    ) -> Tensors:
        """The chunk from frame `start`, given samples that begin at frame `first`."""
        reach = self._reach
        skip = minimum(start, reach.front_end)
        begin = (start - skip - first) * reach.frame_samples
        most = (skip + _CHUNK_FRAMES + reach.ahead) * reach.frame_samples
        chunk = samples.rows(begin, minimum(samples.extents[0] - begin, most))
        before = [part.rows(0, minimum(start, reach.back)) for part in recent]
        return self._module.call(self.graph, [chunk, *before], {_SKIP: skip, _START: start})


def _only_if(wanted: Value, tensors: Tensors) -> Tensors:
    """Else a row of each: IREE's runner copies every result, even one that it then discards."""
    return [tensor.rows(0, select(wanted, tensor.extents[0], 1)) for tensor in tensors]


def _to_samples(integers: Tensor) -> Tensor:
    return integers.astype(DType.F32) * (1 / FULL_SCALE)


def _last_rows(tensor: DeviceTensor, most: int) -> DeviceTensor:
    count = minimum(tensor.extents[0], most)
    return tensor.rows(tensor.extents[0] - count, count)
