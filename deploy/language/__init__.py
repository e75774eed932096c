"""Prompts, replies and chats with a language bundle."""
