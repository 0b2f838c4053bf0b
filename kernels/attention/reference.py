"""What `kernelkiln tune` checks each candidate against."""

import numpy


def reference(q, k, v, allowed, mask, rows, keys, span, scale, **rest):
    own, key = numpy.arange(rows)[:, None] + keys - rows, numpy.arange(keys)
    seen = {
        "none": True,
        "causal": key <= own,
        "custom": allowed > 0,
        "sliding": (key <= own) & (key > own - span),
        "chunked": (key <= own) & (key // max(span, 1) == own // max(span, 1)),
    }[mask]
    scores = q @ k.transpose(0, 2, 1) * scale
    weights = numpy.exp(scores - scores.max(-1, keepdims=True)) * seen
    return weights / numpy.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v
