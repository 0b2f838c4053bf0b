"""nvcc: its flags, its steps, and the files that they pass to each other."""
