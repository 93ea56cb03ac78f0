"""Finds reasoning and tool calls in an answer while it is being written."""
