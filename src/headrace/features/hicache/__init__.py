"""Keeps KV in host memory and in a folder, so that a prefix outlives the pool and the process."""
