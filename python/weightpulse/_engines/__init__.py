"""Models that fuse or shard their weights, as a PlacedSubscriber sees them."""
