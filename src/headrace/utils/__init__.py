"""Small helpers that know nothing about models or requests."""
