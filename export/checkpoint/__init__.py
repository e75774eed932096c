"""Read Hugging Face checkpoints."""
