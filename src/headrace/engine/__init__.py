"""The step loop and its control operations."""
