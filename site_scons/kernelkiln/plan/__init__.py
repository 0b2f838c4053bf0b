"""Pure planning: expand families, predict costs and pack instances into units."""
