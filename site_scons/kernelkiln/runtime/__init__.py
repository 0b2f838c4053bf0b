"""Modules that are copied into each generated Python package, and so import nothing of kernelkiln.

They keep to Python 3.9, as the Hugging Face hub asks.
"""
