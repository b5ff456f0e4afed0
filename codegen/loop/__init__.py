"""Kernels made of plain loops: maps, reductions, stencils and scatters."""
