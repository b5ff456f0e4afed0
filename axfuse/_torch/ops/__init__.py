"""The converters from ATen ops to graph ops, by family."""
