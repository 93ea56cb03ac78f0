"""Tries each stated limit against a real server, and reports the memory and the stall that a call causes."""
