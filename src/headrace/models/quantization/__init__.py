"""Decodes pre-quantized safetensors checkpoints, in the layouts of the libraries that write them."""
