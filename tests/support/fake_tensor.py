"""A NumPy array that claims to lie on a GPU, for launchers that are host code."""

import ctypes
import types

import numpy

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CUDA = 2


class OnGpu:
    def __init__(self, array, device=0, has_memory=True):
        self.array, self.device, self.has_memory = array, device, has_memory

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        place = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + 8)
        place[:] = self.__dlpack_device__()
        if not self.has_memory:
            ctypes.c_void_p.from_address(_pointer_in(capsule, b"dltensor")).value = None
        return capsule


class OfArrayApi(OnGpu):
    """As an array of a framework that has the array API. What it leaves empty is full of 77."""

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)

    def __array_namespace__(self):
        return types.SimpleNamespace(
            __name__="arrays",
            int32=numpy.int32,
            float64=numpy.float64,
            empty=lambda shape, dtype, device: OfArrayApi(numpy.full(shape, 77, dtype), device),
            zeros=lambda shape, dtype, device: OfArrayApi(numpy.zeros(shape, dtype), device),
            permute_dims=lambda given, order: OfArrayApi(given.array.transpose(order), given.device),
        )


def launch_on_cpu(*operators):
    """Let these operators take PyTorch's tensors on the CPU."""

    def disguised(launch):
        def on_gpu(value):
            # No operator of PyTorch runs here, so a mode that watches them sees nothing.
            kind = numpy.dtype(str(value.dtype).removeprefix("torch."))
            memory = (ctypes.c_char * 2**30).from_address(value.data_ptr())
            strides = [stride * kind.itemsize for stride in value.stride()]
            return OnGpu(numpy.ndarray(tuple(value.shape), kind, memory, strides=strides))

        return lambda *given: launch(*(on_gpu(value) if hasattr(value, "data_ptr") else value for value in given))

    for operator in operators:
        operator._launch = disguised(operator._launch)
