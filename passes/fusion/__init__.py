"""Grouping nodes into kernels, and putting those in order."""
