"""What surrounds a family's blocks: the embedding, the final norm and the output head."""

from collections.abc import Callable, Sequence

from .. import ops
from ..checkpoint import Checkpoint
from ..errors import SkdeployError
from ..language import AttentionSpec, KVCache
from ..ops import Rotation
from ..ops.capping import soft_cap
from ..tensor import Tensor
from .layers import RMSNorm, Scope
from .settings import DecoderSettings

Block = Callable[[Tensor, KVCache, Rotation | None], Tensor]

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Decoder:
    """A `LanguageModel`. `block` makes one layer from its tensors and its index.

    Tensors whose names start with one of `ignored` may be stored without being used.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: DecoderSettings,
        block: Callable[[Scope, int], Block],
        *,
        norm: type[RMSNorm] = RMSNorm,
        norm_name: str = "norm",
        embedding_scale: float | None = None,
        logit_cap: float | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        model, indices = Scope(checkpoint, "model"), range(settings.num_hidden_layers)
        self.embed_tokens, self.lm_head = _tables(checkpoint, settings)
        self.embedding_scale, self.logit_cap = embedding_scale, logit_cap
        self.layers = [block(model / "layers" / index, index) for index in indices]
        self.norm = norm(model / norm_name, settings.hidden_size, settings.rms_norm_eps)
        _refuse_unused_tensors(checkpoint, len(self.layers), ignored)

        self.vocab_size = self.lm_head.shape.fixed(0)
        self.max_positions = settings.max_positions
        self.rotaries = [settings.rotary(index) for index in indices]
        self.attention: Sequence[AttentionSpec] = settings.caches()

    def embed(self, tokens: Tensor) -> Tensor:
        x = ops.embed(tokens, self.embed_tokens)
        return x * self.embedding_scale if self.embedding_scale else x

    def rotations(self, cache: KVCache) -> list[Rotation | None]:
        """Returns each layer's rotation. Layers that turn alike share one."""
        made = {x: x.at(cache.positions) if x else None for x in dict.fromkeys(self.rotaries)}
        return [made[rotary] for rotary in self.rotaries]

    def hidden(self, tokens: Tensor, cache: KVCache) -> Tensor:
        x = self.embed(tokens)
        for layer, rotation in zip(self.layers, self.rotations(cache), strict=True):
            x = layer(x, cache, rotation)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = ops.linear(self.norm(hidden), self.lm_head)
        return soft_cap(logits, self.logit_cap) if self.logit_cap else logits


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


def _refuse_unused_tensors(checkpoint: Checkpoint, layers: int, ignored: Sequence[str]) -> None:
    """A bias or scale that nothing reads means that the model is not the one we would compute.

    Other heads, a vision tower and layers past num_hidden_layers do not affect the text.
    """
    read = ("embed_tokens", "embedding_norm.", "per_layer_", "norm.", "lm_head.")
    blocks = tuple(f"layers.{index}." for index in range(layers))
    for name in checkpoint.unused_tensors():
        if name.startswith(tuple(ignored)) or ".rotary_emb." in name:
            continue
        if name.startswith((*read, *blocks)):
            raise SkdeployError(
                f"{checkpoint.folder} has the tensor {name}, but a {checkpoint.model_type} model "
                "with this config.json has no use for it. Check that model_type and the bias "
                "settings are those that the model was trained with."
            )
