"""PyTorch's graphs as axfuse programs.

This lies apart from `axfuse.torch`, whose import makes "axfuse" the process's accelerator. `torch.compile` must not.
"""
