"""Chat templates, and the parsers that read what a chat model writes."""
