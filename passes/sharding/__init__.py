"""One rank's share of a graph."""
