"""The options of a reply that skdeploy.toml holds too. Every command imports them."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

MOST_ALTERNATIVES = 20


def _number(**bounds: Any) -> Any:
    return Field(default=None, strict=True, allow_inf_nan=False, **bounds)


class Preferences(BaseModel):
    """None means that an option was not given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    temperature: float | None = _number(ge=0, le=1000)
    top_k: int | None = Field(default=None, strict=True, ge=0)
    top_p: float | None = _number(gt=0, le=1)
    min_p: float | None = _number(ge=0, le=1)
    seed: int | None = Field(default=None, strict=True)
    repetition_penalty: float | None = _number(ge=0.001, le=1000)
    presence_penalty: float | None = _number(ge=-1000, le=1000)
    frequency_penalty: float | None = _number(ge=-1000, le=1000)
    stop: (
        Annotated[
            list[Annotated[str, Field(min_length=1, max_length=256)]],
            Field(max_length=64),
            BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
        ]
        | None
    ) = None
    logprobs: int | None = Field(default=None, strict=True, ge=0, le=MOST_ALTERNATIVES)
    think: StrictBool | None = None
    template_args: dict[str, Any] | None = None
    tool_choice: str | None = None
