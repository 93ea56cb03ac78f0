"""Tensor parallelism: one model over several processes, of which rank 0 schedules and the others run its plans."""
