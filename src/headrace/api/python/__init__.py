"""`headrace.Engine`, the Python API."""
