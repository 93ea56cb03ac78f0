"""Runs a document of many pages as a chain of windows. Only a server of an image model imports this."""
