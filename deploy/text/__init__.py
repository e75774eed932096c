"""Tokens, chat templates and tool calls."""
