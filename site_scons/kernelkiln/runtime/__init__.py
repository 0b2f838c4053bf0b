"""Modules that are copied into each generated Python package, and so import nothing of kernelkiln."""
