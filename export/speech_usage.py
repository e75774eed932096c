"""What a host must know to drive a speech model. Importing this does not load the tracer."""

from pydantic import BaseModel

SAMPLE_RATE = 16_000
_TIMESTAMPS = 1501
"""Whisper has one for every 20 ms from 0 to 30 s."""


class Reach(BaseModel, frozen=True):
    """How far a streaming encoder looks around a frame, in frames."""

    frame_samples: int
    front_end: int
    """Earlier frames whose samples the convolutions read."""
    back: int
    """Earlier frames that a layer attends to."""
    ahead: int
    """Later frames that change the output, through all the layers."""


class Steering(BaseModel, frozen=True):
    """What Whisper needs for timestamps or a vocabulary prompt.

    Its module picks the rules for a token by its position, which suits only the plain prompt.
    """

    previous: int
    """The id that opens a vocabulary prompt."""
    suppressed: tuple[int, ...]
    first_suppressed: tuple[int, ...]
    latest_start: int | None
    """How many timestamps in the first one may be, at most."""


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
    steering: Steering | None = None
    """None for Moonshine, and for a Whisper that an earlier release built."""

    def timestamp_ids(self, vocab_size: int) -> range:
        """Returns the ids that are not text. The words that a fine-tune added come after them."""
        first = self.first_timestamp
        return range(first, min(first + _TIMESTAMPS, vocab_size)) if first else range(0)
