"""Profiling, debugging and reports."""
