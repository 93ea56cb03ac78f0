"""Fetches, decodes and preprocesses images into multimodal items. Only a vision model's server imports this."""
