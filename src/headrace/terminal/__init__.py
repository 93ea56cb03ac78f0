"""`headrace chat` and `headrace batch`: clients of the HTTP API, be it a server's or this process's own."""
