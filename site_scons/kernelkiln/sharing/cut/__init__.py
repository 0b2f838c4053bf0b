"""Cutting a fused unit's host object and PTX into one whole object for each member."""
