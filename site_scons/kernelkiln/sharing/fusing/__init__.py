"""Deciding whether sources may share a compile. Workers run this, so it keeps to the standard library."""
