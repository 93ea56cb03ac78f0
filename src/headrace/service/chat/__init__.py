"""Turns a conversation into a prompt, and plans how its answer is parsed."""
