// A product of small whole numbers through the dispatcher, against a plain loop. It needs the driver and no toolkit.
#include <kiln_kernels.h>

#include <cstdio>

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxSetCurrent(void*);
int cuCtxSynchronize();
int cuMemAllocHost_v2(float**, size_t);
}

int main() {
  constexpr int m = 30, n = 50, k = 70;
  void* context;
  float* a;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  if (cuMemAllocHost_v2(&a, sizeof(float) * (m * k + k * n + m * n))) return 1;
  float *b = a + m * k, *c = b + k * n;
  for (int i = 0; i < m * k + k * n; ++i) a[i] = i % 11 - 5;

  kiln_kernels_blas_launcher launch;
  if (kiln_kernels_select_blas("fp32", "n", "n", 64, 64, 16, true, &launch)) return puts(kiln_kernels_last_error());
  if (launch(a, b, c, m, n, k, 1, 0, nullptr) || cuCtxSynchronize()) return 1;

  int wrong = 0;
  for (int i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int d = 0; d < k; ++d) sum += a[i / n * k + d] * b[d * n + i % n];
    wrong += sum != c[i];
  }
  printf("%d of %d wrong\n", wrong, m * n);
}
