"""Descriptions of the formats in which models write reasoning, text and tool calls."""
