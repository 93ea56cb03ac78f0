"""Which KV pages are free, cached or in use. Holds page numbers, never tensors."""
