"""The pipeline that the front doors share, from a project folder to linked libraries."""
