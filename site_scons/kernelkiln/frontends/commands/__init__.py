"""Other build tools' compile commands, and the graphs that they come from."""
