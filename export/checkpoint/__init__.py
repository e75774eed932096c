"""Read a Hugging Face checkpoint, from a folder or from the Hub, without PyTorch."""

from .checkpoint import Checkpoint

__all__ = ["Checkpoint"]
