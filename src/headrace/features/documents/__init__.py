"""Runs requests one after the other, on one budget of tokens: the windows of a document."""
