"""The fused CUDA kernels, in Triton."""
