"""Graph-to-graph rewrites, one to a file."""
