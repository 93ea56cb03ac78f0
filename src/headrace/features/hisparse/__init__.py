"""HiSparse: a decoding request's KV lives in a host pool, and the device keeps a small buffer of it."""
