"""The `kernelkiln` command."""
