"""Launch settings: their declarations, how they are read and checked, and logging."""
