"""The model runner: loads a model, and runs the scheduler's `StepPlan`s on a backend."""
