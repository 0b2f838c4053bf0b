"""What `kernelkiln tune` checks each candidate against."""


def reference(a, b, **rest):
    return a @ b.T
