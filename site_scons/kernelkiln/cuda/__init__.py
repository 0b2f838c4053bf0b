"""Architectures, toolkits and binaries."""
