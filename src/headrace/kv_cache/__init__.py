"""KV cache bookkeeping: which pages are free, cached or in use. It holds page numbers, never tensors."""
