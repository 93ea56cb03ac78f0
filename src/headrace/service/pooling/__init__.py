"""Embeddings, reranking and label scores."""
