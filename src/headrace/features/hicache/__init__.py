"""HiCache, the hierarchical cache: keeps KV in host memory and in files, so a prefix survives eviction and restarts."""
