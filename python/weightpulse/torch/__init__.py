"""PyTorch: sharded trainers, process groups and optimizers."""

from weightpulse._tensors.placements import Placement, Shard
from weightpulse.torch._broadcast import Broadcast, Broadcaster
from weightpulse.torch._placed import PlacedSubscriber, PlacedUpdate
from weightpulse.torch._profiler import OptimizerProfiler
from weightpulse.torch._sharded import ShardedPublisher

__all__ = [
    "Broadcast",
    "Broadcaster",
    "OptimizerProfiler",
    "PlacedSubscriber",
    "PlacedUpdate",
    "Placement",
    "Shard",
    "ShardedPublisher",
]
