"""Answers a file of requests. The output file is the only state that outlives a run."""
