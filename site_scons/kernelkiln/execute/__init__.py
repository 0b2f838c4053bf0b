"""Machine limits, the pool, processes, receipts and the cache."""
