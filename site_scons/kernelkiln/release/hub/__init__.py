"""A release in the layout that Hugging Face's `kernels` package loads."""
