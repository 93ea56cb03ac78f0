"""Reads the mmproj file that holds the vision encoder of a GGUF model."""
