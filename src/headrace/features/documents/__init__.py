"""Runs a document's page groups as a chain of requests, one after another, on one token budget."""
