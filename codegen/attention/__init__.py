"""Kernels for fused attention."""
