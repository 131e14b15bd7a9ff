class CompileError(Exception):
    """The input cannot be compiled. The message names the cause and the remedy."""
