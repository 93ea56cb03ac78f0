"""Headrace beside llama.cpp's server. `make bench` runs it."""
