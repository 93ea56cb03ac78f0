"""Decides what each step computes. Does no I/O and is handed its clock."""
