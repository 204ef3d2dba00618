"""Times the library and other MoE kernels in one process, on the same tensors."""

import os

# torch's usual way to look for a GPU starts CUDA, which the workers that are forked later could then not use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
