"""Steps that are not run again, because one has read the same before."""
