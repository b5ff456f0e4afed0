"""PyTorch programs on any OpenCL device."""
