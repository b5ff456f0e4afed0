"""The options that executors and ONNX sessions share."""

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
CONVOLUTIONS = ("auto", "direct", "winograd")
