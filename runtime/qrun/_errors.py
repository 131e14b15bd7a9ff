class RunError(Exception):
    """An artifact, device or request cannot be used. The message names the cause and the remedy."""
