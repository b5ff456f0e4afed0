"""Kernels for products and convolutions."""
