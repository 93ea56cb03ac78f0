"""Splits each request between a worker that reads its prompt and one that writes its answer."""
