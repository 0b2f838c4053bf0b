"""Starting a project, and adopting a tree that another tool builds."""
