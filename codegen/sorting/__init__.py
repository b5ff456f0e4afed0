"""The kernels that sort."""
