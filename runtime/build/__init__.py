"""Turning kernel source into binaries, and the cache on disk."""
