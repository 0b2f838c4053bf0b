"""`linear(x, weight)` for half-precision matrices, on CUTLASS."""

import torch

from . import kernels

kernels.load()
linear = torch.ops.fastlinear.linear
