"""CUDA kernel families. Each function gives a source and the geometry to launch it with."""
