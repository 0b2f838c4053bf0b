"""Pure generation of the dispatcher, its headers and the Python package."""
