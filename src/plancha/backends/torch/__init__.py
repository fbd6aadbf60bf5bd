"""The PyTorch back end, for GPUs: plain ops on any device, and Triton kernels on CUDA."""
