"""The ops and values that only passes make."""
