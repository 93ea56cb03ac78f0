"""Runs a `StepPlan` on a backend."""
