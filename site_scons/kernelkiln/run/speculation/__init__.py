"""Compiling what a build is expected to ask for, before it asks."""
