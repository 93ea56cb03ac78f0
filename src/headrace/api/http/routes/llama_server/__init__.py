"""The routes of llama-server that editors use."""
