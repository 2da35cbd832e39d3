"""PyTorch: sharded trainers, process groups and optimizers."""

from weightpulse.torch._broadcast import Broadcast, Broadcaster
from weightpulse.torch._profiler import OptimizerProfiler
from weightpulse.torch._sharded import ShardedPublisher

__all__ = ["Broadcast", "Broadcaster", "OptimizerProfiler", "ShardedPublisher"]
