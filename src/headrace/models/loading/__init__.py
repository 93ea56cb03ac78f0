"""Finds a checkpoint's tensors and turns them into a backend's weights."""
