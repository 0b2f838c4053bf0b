"""What outlives a compile: digests, receipts, the cache, learned costs and the journal."""
