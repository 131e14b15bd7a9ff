VERSION = "0.1.0"  # of the compiler too
