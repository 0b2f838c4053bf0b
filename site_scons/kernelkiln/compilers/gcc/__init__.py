"""The host compiler, g++ or clang: what it is, what it reads and what it writes."""
