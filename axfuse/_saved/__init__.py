"""Saved programs: the file, what goes into it, running it, and the C project. docs/deploying.md has the format."""
