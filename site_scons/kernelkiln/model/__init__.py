"""Plain data: targets, items, units, plans, actions, and what a worker is asked and answers."""
