"""What a host must know to drive a speech model. Importing this does not load the tracer."""

from pydantic import BaseModel

SAMPLE_RATE = 16_000


class Reach(BaseModel, frozen=True):
    """How far a streaming encoder looks around a frame, in frames."""

    frame_samples: int
    front_end: int
    """Earlier frames whose samples the convolutions read."""
    back: int
    """Earlier frames that a layer attends to."""
    ahead: int
    """Later frames that change the output, through all the layers."""


class Usage(BaseModel, frozen=True):
    """A bundle's manifest stores this, so a new field needs a default."""

    prompt: tuple[int | None, ...]
    """The decoder's first ids. None stands for a language that the model detects."""
    languages: dict[str, int] = {}
    """The id for each language code. It is the prompt's second."""
    first_timestamp: int | None = None
    """Ids from here on are not text, although the tokenizer would spell them."""
    max_samples: int
    """The longest piece of audio for one pass."""
    tokens_per_second: float
    """More than this is taken for a repetition loop."""
    reach: Reach | None = None
    """None for an encoder that needs the whole piece."""
