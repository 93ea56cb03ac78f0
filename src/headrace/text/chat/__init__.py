"""Chat templates, and the reasoning and tool-call parsers for a chat model's output."""
