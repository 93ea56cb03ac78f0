"""The HTTP server. `app` assembles the handlers in `routes`; the other packages move bytes for them."""
