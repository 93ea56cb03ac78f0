"""The status page. Its files are static and need no key, and its scripts call the API as any client does."""
