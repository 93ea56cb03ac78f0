"""Guesses the next tokens, so that one step can give a request several. It never changes which."""
