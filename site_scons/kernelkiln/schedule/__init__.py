"""The pool, with named job states and no clock, and the machine's limits."""
