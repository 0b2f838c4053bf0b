#include <Python.h>
#include <squares_instances.h>

// square(address, count) squares floats on the GPU in place, and returns CUDA's status.
static PyObject* square(PyObject*, PyObject* arguments) {
  unsigned long long address;
  int count;
  if (!PyArg_ParseTuple(arguments, "Ki", &address, &count)) return nullptr;
  return PyLong_FromLong(squares_square_256(reinterpret_cast<float*>(address), count));
}

static PyMethodDef methods[] = {{"square", square, METH_VARARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "squares", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_squares() { return PyModule_Create(&module); }
