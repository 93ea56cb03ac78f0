"""Diffusion language models, which fill a block of positions over several passes."""
