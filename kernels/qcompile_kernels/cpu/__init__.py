"""The cpu target's weight layout and kernel families."""
