"""The HTTP server.

`routes` holds the handlers, and `app` assembles them into an ASGI application. `connection` manages the sockets, `body`
reads request bodies, `reply` writes responses, and `openapi` describes the API.
"""
