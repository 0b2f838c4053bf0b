"""A NumPy array that claims to lie on a GPU, for launchers that are host code."""

import ctypes

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CUDA = 2


class OnGpu:
    def __init__(self, array, device=0):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        place = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + 8)
        place[:] = self.__dlpack_device__()
        return capsule
