"""Converters from ONNX ops to graphs, by family."""
