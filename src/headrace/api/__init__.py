"""The HTTP, gRPC and Python front ends. They only translate to and from the service's calls."""
