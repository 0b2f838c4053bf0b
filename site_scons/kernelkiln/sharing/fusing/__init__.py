"""Whether members may share a translation unit, judged from their own text."""
