"""Tokenization, detokenization, stop strings, chat templates and constrained decoding."""
