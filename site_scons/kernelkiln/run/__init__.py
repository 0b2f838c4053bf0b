"""`kernelkiln run`: serving the compiles of a build that another tool is in charge of."""
