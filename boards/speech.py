"""Compiling a speech model into a module whose entry is `transcribe`. See speech_protocol.py."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..export import ops
from ..export.graph import Graph, trace
from ..export.language import KVCache
from ..export.models.speech_model import SpeechModel, StreamingModel
from ..export.progress import Progress, silent
from ..export.quantize import WeightPlan
from ..export.shapes import Dim, DType, Extent, TensorType, resolve
from ..export.tensor import Tensor
from .compile import Compiled, compile_module, new_module, with_decoder_facts
from .decoder import Decoder
from .footprint import check_bindings, scratch_bytes
from .host import DeviceTensor
from .kernels.values import INDEX, Value, minimum
from .loop import REQUEST, Generation
from .lower import Module
from .profile import Profile
from .speech_protocol import FULL_SCALE, HEADER, TRANSCRIBE

_SAMPLES, _FRAMES = Dim("samples"), Dim("frames")
_KEPT, _SKIP, _RECENT = Dim("kept"), Dim("skip"), Dim("recent")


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
    encoder = _Encoder(module, model)

    def hidden(tokens: Tensor, cache: KVCache, *cross: Tensor) -> Tensor:
        return model.hidden(tokens, cache, model.listen_to(cross))

    def restrict(logits: Tensor, position: Extent) -> Tensor:
        return model.restrict(logits, ops.size(position).reshape(1))

    decoder = Decoder(module, model.attention, hidden, encoder.cross_types, chunked=False)
    head = decoder.head(model.logits, restrict)

    def transcribe(request: DeviceTensor, *state: DeviceTensor) -> list[DeviceTensor]:
        header = {name: request.element(at).to(INDEX) for at, name in enumerate(HEADER)}
        decoding = request.rows(len(HEADER), header["decoding_words"])
        samples = request.rows(len(HEADER) + header["decoding_words"], header["samples"])
        cross, new_state = encoder.run(samples, state, header)
        generation = Generation(decoder, head, stop_ids, decoding, cross)
        generation.run()
        return [generation.logits, *new_state]

    widths = enumerate(state_widths(model))
    state = [TensorType([Dim(f"state {index}"), width]) for index, width in widths]
    module.add_function(TRANSCRIBE, [REQUEST, *state], transcribe)
    largest = decoder.largest_extents(model.max_positions) | encoder.largest_extents()
    check_bindings([encoder.graph, decoder.decode, head], largest, profile)
    compiled = compile_module(
        module, profile, folder, external_weights=external_weights, progress=progress
    )
    return replace(
        with_decoder_facts(compiled, decoder, head, model.max_positions),
        cache_fixed_bytes=4 * largest[_FRAMES] * sum(model.cross_widths),
        scratch_bytes=scratch_bytes([encoder.graph, head], largest),
        can_rewind=False,
    )


def state_widths(model: SpeechModel) -> list[int]:
    return [*model.cross_widths, *model.recent_widths] if isinstance(model, StreamingModel) else []


class _Encoder:
    """From samples to the cross cache, through the state if the model has one."""

    def __init__(self, module: Module, model: SpeechModel) -> None:
        self._module, self._model = module, model
        self._cross_count = len(model.cross_widths)
        self.graph = module.prepare(_trace_encoder(model))
        self._frames = self.graph.outputs[0].shape[0]
        frames = _FRAMES if isinstance(self._frames, Dim) else self._frames
        self.cross_types = [TensorType([frames, width]) for width in model.cross_widths]

    def largest_extents(self) -> dict[Dim, int]:
        extents = {_SAMPLES: self._model.usage.max_samples, _KEPT: 0, _SKIP: 0, _RECENT: 0}
        return extents | {_FRAMES: resolve(self._frames, extents)}

    def run(
        self, samples: DeviceTensor, state: Sequence[DeviceTensor], header: dict[str, Value]
    ) -> tuple[list[DeviceTensor], list[DeviceTensor]]:
        """The cross cache and the next state."""
        count, reach = self._cross_count, self._model.usage.reach
        kept = [part.rows(0, header["kept"]) for part in state[:count]]
        recent = [part.rows(0, header["recent"]) for part in state[count:]]
        results = self._module.call(self.graph, [samples, *kept, *recent], {_SKIP: header["skip"]})
        if reach is None:
            return results, []
        # These rows begin with the frames that the next call will attend to.
        latest = [_last_rows(part, reach.back + reach.ahead) for part in results[count:]]
        return results[:count], [*results[:count], *latest]


def _trace_encoder(model: SpeechModel) -> Graph:
    count = len(model.cross_widths)

    def encode(integers: Tensor, *state: Tensor) -> list[Tensor]:
        samples = integers.astype(DType.F32) * (1 / FULL_SCALE)
        if not isinstance(model, StreamingModel):
            return model.cross_cache(model.encode(samples))
        encoded, recent = model.extend(samples, _SKIP, state[count:])
        pairs = zip(state[:count], model.cross_cache(encoded, _KEPT), strict=True)
        return [*map(ops.concatenate, pairs), *recent]

    widths = enumerate(state_widths(model))
    state = [TensorType([_KEPT if index < count else _RECENT, width]) for index, width in widths]
    return trace(encode, TensorType([_SAMPLES], DType.I32), *state)


def _last_rows(tensor: DeviceTensor, most: int) -> DeviceTensor:
    count = minimum(tensor.extents[0], max(most, 1))
    return tensor.rows(tensor.extents[0] - count, count)
