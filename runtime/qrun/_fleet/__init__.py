"""Replicas on Ray Serve. Ray reads its settings when it is imported, so only `command` and `spec` may come before."""
