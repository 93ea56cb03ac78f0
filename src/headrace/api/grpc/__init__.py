"""The `SglangScheduler` gRPC service, through which the SMG gateway talks to its workers.

"The gateway" in this package means SMG. The package is imported only if a gRPC port is configured.
"""
