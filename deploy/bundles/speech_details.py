"""What a speech bundle's manifest holds besides the keys of every bundle."""

from pydantic import BaseModel

from ...export.errors import SkdeployError
from ...export.speech_usage import Usage
from .bundle import Bundle


class Details(BaseModel, frozen=True):
    """A speech bundle's own part of the manifest."""

    usage: Usage
    state_widths: tuple[int, ...]

    @classmethod
    def of(cls, bundle: Bundle) -> "Details":
        if bundle.manifest.kind != "speech":
            raise SkdeployError(
                f"{bundle.folder} is a {bundle.manifest.kind} bundle, which takes no audio. Build "
                "a speech model, as in `skdeploy build openai/whisper-tiny`, or give --bundle."
            )
        return cls.model_validate(bundle.manifest.details)
