"""Manifests, SCons' sources and others' compile commands, each into items."""
