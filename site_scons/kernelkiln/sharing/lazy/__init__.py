"""Lazy objects: host code that carries the text of its kernels, and the compile of those kernels from that text."""
