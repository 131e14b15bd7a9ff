import signal


class RunError(Exception):
    """An artifact, device or request cannot be used. The message names the cause and the remedy."""


def ending_text(status: int) -> str:
    """How a process ended, from its return code."""
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
