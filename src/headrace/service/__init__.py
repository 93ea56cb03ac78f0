"""One async API over an engine, shared by every protocol."""
