"""`headrace bench`: puts load on any OpenAI-compatible server, and reports its throughput and latency."""
