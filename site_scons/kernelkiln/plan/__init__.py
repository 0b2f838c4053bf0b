"""Pure planning: costs, packing and shards."""
