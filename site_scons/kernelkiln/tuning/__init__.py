"""Timing an operator's candidates on real shapes, and choosing the few that are worth building."""
