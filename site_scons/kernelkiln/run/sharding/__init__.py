"""One build on several runners: which compiles are whose, and waiting for those of the others."""
