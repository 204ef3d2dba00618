"""Times the library and other MoE kernels in one process, on the same tensors."""
