"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from functools import partial

from ..checkpoint import Checkpoint
from ..tensor import derive
from .decoder import Decoder
from .llama import LlamaSettings, plain_block
from .settings import Positive


class GraniteSettings(LlamaSettings, frozen=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier


def load(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.settings(GraniteSettings)
    # A block computes x + m * f(norm(x)). We carry x / m in its place, which makes that Llama's
    # block: only norms read the stream, and they give the same if their epsilon is divided by m².
    m = settings.residual_multiplier
    carried = settings.model_copy(update={"rms_norm_eps": settings.rms_norm_eps / m / m})
    scale = settings.embedding_multiplier / m
    model = Decoder(checkpoint, carried, partial(plain_block, carried), embedding_scale=scale)
    # Scaling the head's input leaves nothing after its product.
    model.norm.weight = derive(model.norm.weight, "scaled", lambda x: x / settings.logits_scaling)
    return model
