"""Diffusion language models (dLLMs), which fill a block of masked positions over several denoising steps."""
