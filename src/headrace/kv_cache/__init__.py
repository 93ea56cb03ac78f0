"""KV cache bookkeeping: which pages are free, cached or in use. Holds page numbers, never tensors."""
