"""The layers and settings that the speech families share."""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ValidationError

from .. import ops
from ..checkpoint import Checkpoint
from ..checkpoint.files import read_optional_json
from ..errors import SkdeployError
from ..language import AttentionSpec
from ..tensor import Tensor
from .layers import ACTIVATIONS, Linear, Scope
from .settings import Activation, Settings, Unsupported

GENERATION = "generation_config.json"
PREPROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"
_EMBEDDING = "model.decoder.embed_tokens.weight"
_HEAD = "proj_out.weight"

S = TypeVar("S", bound=Settings)


class Greedy(Settings, frozen=True):
    """The generation settings with which transformers' greedy search would choose other tokens."""

    bad_words_ids: Unsupported = None
    sequence_bias: Unsupported = None
    no_repeat_ngram_size: Unsupported = None
    min_length: Unsupported = None
    min_new_tokens: Unsupported = None
    repetition_penalty: Annotated[Unsupported, BeforeValidator(lambda x: x not in (None, 1))] = None


class LayerNorm:
    def __init__(self, scope: Scope, width: int, *, bias: bool) -> None:
        self.weight = scope.parameter("weight", width)
        self.bias = scope.parameter("bias", width) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias)


class Conv:
    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        width: int,
        *,
        stride: int,
        padding: int | tuple[int, int],
    ) -> None:
        self.weight = scope.parameter("weight", outputs, inputs, width)
        self.bias = scope.parameter("bias", outputs)
        self.stride, self.padding = stride, padding

    def __call__(self, x: Tensor) -> Tensor:
        return ops.conv1d(x, self.weight, self.bias, stride=self.stride, padding=self.padding)


class MLP:
    def __init__(self, scope: Scope, width: int, inner: int, activation: Activation) -> None:
        self.fc1 = Linear(scope / "fc1", width, inner, bias=True)
        self.fc2 = Linear(scope / "fc2", inner, width, bias=True)
        self.activation = ACTIVATIONS[activation]

    def __call__(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class Projections:
    """The four matrices of an attention layer. `biased` has the initials of those with a bias."""

    def __init__(
        self, scope: Scope, width: int, spec: AttentionSpec, *, biased: str, output: str
    ) -> None:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q = Linear(scope / "q_proj", width, queries, bias="q" in biased)
        self.k = Linear(scope / "k_proj", width, keys, bias="k" in biased)
        self.v = Linear(scope / "v_proj", width, keys, bias="v" in biased)
        self.out = Linear(scope / output, queries, width, bias="o" in biased)

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.q(x), self.k(x), self.v(x)


def token_tables(checkpoint: Checkpoint, shape: tuple[int, int], *, tied: bool) -> list[Tensor]:
    """The embedding and the head, which are one tensor if their values are the same."""
    keys = [key for key in (_EMBEDDING, _HEAD) if checkpoint.has(key) or not tied] or [_EMBEDDING]
    tables = [checkpoint.parameter(key, shape) for key in keys]
    return tables if len(keys) == 2 and not checkpoint.same_values(*keys) else tables[:1] * 2


def generation_settings(checkpoint: Checkpoint, schema: type[S]) -> S:
    """As in transformers, config.json's own values count only without a generation config."""
    values = read_optional_json(checkpoint.file(GENERATION)) or dict(checkpoint.config)
    return _validate(schema, values, checkpoint.file(GENERATION))


def feature_settings(checkpoint: Checkpoint, schema: type[S]) -> S:
    """The feature extractor's settings, which transformers 5 nests in the processor's file."""
    processor = read_optional_json(checkpoint.file(_PROCESSOR))
    for key in ("feature_extractor", "audio_processor"):
        if key in processor:
            return _validate(schema, processor[key], checkpoint.file(_PROCESSOR))
    path = checkpoint.file(PREPROCESSOR)
    return _validate(schema, read_optional_json(path), path)


def _validate(schema: type[S], values: Any, where: object) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = "".join(
            f"\n  {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            for problem in error.errors()
        )
        raise SkdeployError(f"{where} cannot be used:{problems}") from error
