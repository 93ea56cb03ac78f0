"""The status page. Its files hold no data and need no key; its scripts call the API as any client does."""
