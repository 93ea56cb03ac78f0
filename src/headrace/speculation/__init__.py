"""Guesses the next few tokens, so that one step can verify them all."""
