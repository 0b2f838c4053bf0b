"""Wheels, audits and releases."""
