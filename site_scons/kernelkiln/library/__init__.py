"""Objects into libraries: linking, the dispatcher, headers and the Python package."""
