"""What surrounds a family's blocks: the embedding, the final norm and the output head."""

from collections.abc import Callable, Sequence

from .. import ops
from ..checkpoint import Checkpoint
from ..errors import SkdeployError
from ..language import AttentionSpec, KVCache
from ..ops import Rotation
from ..tensor import Tensor
from .layers import RMSNorm, Scope
from .settings import DecoderSettings

Block = Callable[[Tensor, KVCache, Rotation], Tensor]

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Decoder:
    """A `LanguageModel`. `block` makes one layer from its tensors and its index."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: DecoderSettings,
        block: Callable[[Scope, int], Block],
        *,
        norm: type[RMSNorm] = RMSNorm,
        embedding_scale: float | None = None,
    ) -> None:
        model, indices = Scope(checkpoint, "model"), range(settings.num_hidden_layers)
        self.embed_tokens, self.lm_head = _tables(checkpoint, settings)
        self.embedding_scale = embedding_scale
        self.layers = [block(model / "layers" / index, index) for index in indices]
        self.norm = norm(model / "norm", settings.hidden_size, settings.rms_norm_eps)
        _refuse_unused_tensors(checkpoint, len(self.layers))

        self.vocab_size = self.lm_head.shape.fixed(0)
        self.max_positions = settings.max_position_embeddings
        self.frequencies = [tuple(settings.frequencies(index)) for index in indices]
        heads = settings.num_attention_heads, settings.kv_heads, settings.head_size
        self.attention: Sequence[AttentionSpec] = [
            AttentionSpec(*heads, settings.window(index), settings.attention_scale)
            for index in indices
        ]

    def hidden(self, tokens: Tensor, cache: KVCache) -> Tensor:
        rotations = {key: ops.rotation(cache.positions, key) for key in set(self.frequencies)}
        x = ops.embed(tokens, self.embed_tokens)
        if self.embedding_scale:
            x = x * self.embedding_scale
        for layer, frequencies in zip(self.layers, self.frequencies, strict=True):
            x = layer(x, cache, rotations[frequencies])
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(self.norm(hidden), self.lm_head)


def _tables(checkpoint: Checkpoint, settings: DecoderSettings) -> tuple[Tensor, Tensor]:
    """The embedding and the head. Tied ones come as either tensor, or as two equal copies."""
    keys = [key for key in (_EMBEDDING, _HEAD) if checkpoint.has(key)] or [_EMBEDDING]
    if len(keys) == 1 and settings.tie_word_embeddings is False:
        keys = [_EMBEDDING, _HEAD]
    # Adding tokens grows the tables, and not every tool then updates vocab_size.
    rows = max((settings.vocab_size, *checkpoint.shape(keys[0])[:1]))
    tables = [checkpoint.parameter(key, (rows, settings.hidden_size)) for key in keys]
    if len(keys) == 2 and not checkpoint.same_values(*keys):
        return tables[0], tables[1]
    return tables[0], tables[0]


def _refuse_unused_tensors(checkpoint: Checkpoint, layers: int) -> None:
    """A bias or scale that nothing reads means that the model is not the one we would compute.

    Other heads, a vision tower and layers past num_hidden_layers do not affect the text.
    """
    read = ("embed_tokens.", "norm.", "lm_head.", *(f"layers.{index}." for index in range(layers)))
    for name in checkpoint.unused_tensors():
        if name.startswith(read) and ".rotary_emb." not in name:
            raise SkdeployError(
                f"{checkpoint.folder} has the tensor {name}, but a {checkpoint.model_type} model "
                "with this config.json has no use for it. Check that model_type and the bias "
                "settings are those that the model was trained with."
            )
