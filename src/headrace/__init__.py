"""Headrace: a fast language-model server that loses no request."""
