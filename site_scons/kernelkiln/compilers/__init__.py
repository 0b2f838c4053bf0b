"""What each compiler's commands, steps, files and messages mean."""
