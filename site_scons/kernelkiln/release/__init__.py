"""Wheels, the audit and the matrix."""
