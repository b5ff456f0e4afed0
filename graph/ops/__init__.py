"""Ops that are short functions over the primitives."""
