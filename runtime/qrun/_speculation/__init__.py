"""Guess a sequence's next tokens, and check them all in one step."""
