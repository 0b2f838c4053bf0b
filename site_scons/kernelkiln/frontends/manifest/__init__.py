"""Variables, `[tool.kernelkiln]` and `kernel.toml`, read into checked models."""
