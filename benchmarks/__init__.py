"""Benchmarks. Every claim is a ratio between things that one run measured on one machine."""
