"""From a unit to a graph of tasks: alone, forked or fused. Workers run this with the standard library alone."""
