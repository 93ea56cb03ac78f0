"""Readers for the file formats of a checkpoint that several layers need."""
