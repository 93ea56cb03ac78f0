"""The `SglangScheduler` service of the SMG gateway's protocol. Nothing imports it unless a gRPC port is asked for."""
