"""Dividing the work of one cicc by kernel, into pieces whose PTX becomes one module."""
