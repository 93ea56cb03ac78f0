"""Streaming parsers that extract reasoning and tool calls from a model's output."""
