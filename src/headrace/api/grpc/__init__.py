"""The SMG gateway's `SglangScheduler` gRPC service. This package is imported only if a gRPC port is configured."""
