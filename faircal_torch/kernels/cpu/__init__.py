"""The fused CPU kernels, in numba."""
