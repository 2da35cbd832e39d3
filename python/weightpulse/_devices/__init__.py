"""Tensors on an accelerator. Only this package and the adapters import torch."""
