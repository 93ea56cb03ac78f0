"""Tensor parallelism: one model sharded over several processes. Rank 0 schedules, and all ranks run its plans."""
