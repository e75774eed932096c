"""Text stays on the host: tokenising, chat templates, detokenising and tool calls."""
