"""A run under `lazy=`: its objects and its links get the runtime, and lazy objects the kernels of `usage=`."""
