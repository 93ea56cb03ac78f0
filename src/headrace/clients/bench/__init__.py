"""`headrace bench`: loads any OpenAI-compatible server, and reports how fast it was."""
