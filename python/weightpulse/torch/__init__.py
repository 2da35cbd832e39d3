"""PyTorch: sharded trainers, process groups and optimizers."""

from weightpulse.torch._profiler import OptimizerProfiler

__all__ = ["OptimizerProfiler"]
