"""Errors, quantities and files: what every layer needs."""
