"""The HTTP, gRPC and Python front ends.

Each front end translates its requests into a `Call` (service/protocol/call.py), submits that to the service, and
formats the output in its own protocol.
"""
