/* The part of tvm-ffi's stable C ABI, and of DLPack, that the bindings use. With it here, a build needs neither. */
enum {
  KILN_FFI_NONE = 0,
  KILN_FFI_INT = 1,
  KILN_FFI_BOOL = 2,
  KILN_FFI_FLOAT = 3,
  KILN_FFI_OPAQUE = 4,
  KILN_FFI_TENSOR_POINTER = 7,
  KILN_FFI_RAW_STRING = 8,
  KILN_FFI_FUNCTION = 68,
  KILN_FFI_TENSOR = 70,
  KILN_FFI_OBJECT_HEADER_BYTES = 24,
  KILN_DL_CUDA = 2,
  KILN_DL_CUDA_MANAGED = 13
};

typedef struct {
  int32_t type;
  uint32_t padding;
  kiln_value value;
} kiln_any;

typedef struct {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} kiln_tensor;

typedef int (*kiln_ffi_call)(void*, const kiln_any*, int32_t, kiln_any*);
