"""The HTTP server. It runs in one process, and the engine in another."""
