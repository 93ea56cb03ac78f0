"""The service's memory budget and worker threads."""
