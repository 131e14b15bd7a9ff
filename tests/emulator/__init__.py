"""Runs the real CUDA templates on the host, and the Triton kernels under Triton's interpreter."""
