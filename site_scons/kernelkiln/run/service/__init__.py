"""Answering the compilers of a run: from the cache, from a worker, or by letting them run."""
