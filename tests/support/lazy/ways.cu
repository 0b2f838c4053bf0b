// Each way to a kernel or a variable. The way that is named is the first to touch its own instance.
#include <cooperative_groups.h>
#include <cassert>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "ways.cuh"

#define CHECK(call) do { if (cudaError_t error = (call)) { printf("%s: %s\n", #call, cudaGetErrorName(error)); exit(1); } } while (0)

__device__ int counter = 5;
__constant__ int factors[2];
static __device__ int seven = 7;
namespace { __global__ void unnamed(int* out) { *out = 11; } }
static __global__ void file_local(int* out) { *out = 12; }
extern "C" __global__ void with_c_name(int* out) { *out = 13; }
template <class F> __global__ void apply(F f, int* out) { *out = f(); }
__global__ void chatty(int* out) { assert(out); printf("from the GPU\n"); *out = sinf(*out + 1e10f) < 2; }
__global__ void count(int* out) { *out = ++counter; }
__global__ void scale(int* out) { *out = counter * factors[1] + seven; }
__global__ void with_shared(int* out) { extern __shared__ int big[]; big[20000 + threadIdx.x] = 14; __syncthreads(); *out = big[20000]; }
__global__ void cooperative(int* out) { cooperative_groups::this_grid().sync(); *out = 15; }

__device__ int& function_static() { static int value; return value; }
template <int> __device__ int& lambda_static() { return []() -> int& { static int value; return value; }(); }
__global__ void write_function_static(int*) { function_static() = 21; }
__global__ void read_function_static(int* out) { *out = function_static(); }
template <int N> __global__ void write_lambda_static(int*) { lambda_static<N>() = 22; }
template <int N> __global__ void read_lambda_static(int* out) { *out = lambda_static<N>(); }

struct Shape { virtual __device__ int corners() { return 0; } };
struct Square : Shape { __device__ int corners() override { return 4; } };
__global__ void make_shape(int* out) { new (out + 2) Square; }
__global__ void use_shape(int* out) { *out = ((Shape*)(out + 2))->corners(); }
__device__ int twice(int x) { return 2 * x; }
__global__ void take_address(int* out) { *(int (**)(int))(out + 2) = twice; }
__global__ void compare_address(int* out) { *out = *(int (**)(int))(out + 2) == twice; }

static int* out;
static void* arguments[] = {&out};
static cudaStream_t stream;
template <int N> const void* address() { return (const void*)put<N>; }

static void show() {
  int value;
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(&value, out, sizeof value, cudaMemcpyDeviceToHost));
  printf("%d\n", value);
}

static cudaGraphExec_t instantiated(cudaGraph_t graph) { cudaGraphExec_t made; CHECK(cudaGraphInstantiate(&made, graph)); return made; }
static cudaGraph_t new_graph() { cudaGraph_t graph; CHECK(cudaGraphCreate(&graph, 0)); return graph; }
static void launch(cudaGraphExec_t graph) { CHECK(cudaGraphLaunch(graph, stream)); show(); }
static cudaKernelNodeParams node_of(const void* kernel) { return {(void*)kernel, 1, 1, 0, arguments, nullptr}; }
static cudaLaunchConfig_t configuration(int blocks = 1) { return {blocks, 1, 0, stream, nullptr, 0}; }

static cudaGraphNode_t add_node(cudaGraph_t graph, const void* kernel) {
  cudaGraphNode_t node;
  auto parameters = node_of(kernel);
  CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters));
  return node;
}

static void describe(cudaGraphNodeParams& node, const void* kernel) {
  node.type = cudaGraphNodeTypeKernel;
  node.kernel.func = (void*)kernel;
  node.kernel.gridDim = node.kernel.blockDim = dim3(1);
  node.kernel.kernelParams = arguments;
}

void chevrons() { put<1><<<1, 1>>>(out); show(); put<1><<<1, 1>>>(out); show(); }
void odd_names() {
  unnamed<<<1, 1>>>(out); show();
  file_local<<<1, 1>>>(out); show();
  with_c_name<<<1, 1>>>(out); show();
  apply<<<1, 1>>>([] __device__() { return 16; }, out); show();
  apply<<<1, 1>>>([] __device__() { return 17; }, out); show();
}
void literals() { chatty<<<1, 1>>>(out); show(); }
void launch_kernel() { CHECK(cudaLaunchKernel(address<2>(), 1, 1, arguments, 0, stream)); show(); }
void launch_ex() { auto how = configuration(); CHECK(cudaLaunchKernelEx(&how, put<3>, out)); show(); }
void launch_cooperative() { CHECK(cudaLaunchCooperativeKernel(cooperative, 2, 32, arguments)); show(); }
void bad_launch() { put<4><<<1, 5000>>>(out); printf("%s\n", cudaGetErrorName(cudaGetLastError())); }
void set_attribute() {
  CHECK(cudaFuncSetAttribute(with_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 90000));
  with_shared<<<1, 32, 90000>>>(out); show();
  CHECK(cudaFuncSetCacheConfig(put<5>, cudaFuncCachePreferL1));
}
void get_attributes() {
  cudaFuncAttributes found;
  const char* name;
  size_t offset, size;
  CHECK(cudaFuncGetAttributes(&found, put<6>));
  CHECK(cudaFuncGetName(&name, put<7>));
  CHECK(cudaFuncGetParamInfo(address<8>(), 0, &offset, &size));
  printf("%d %d %d %s %zu\n", found.numRegs, found.binaryVersion, found.ptxVersion, name, size);
}
void occupancy() {
  int blocks, grid, block, clusters, size;
  size_t bytes;
  auto how = configuration(2);
  CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, address<9>(), 128, 0));
  CHECK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, put<10>));
  CHECK(cudaOccupancyAvailableDynamicSMemPerBlock(&bytes, put<11>, 2, 128));
  CHECK(cudaOccupancyMaxPotentialClusterSize(&size, put<12>, &how));
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  how.attrs = &cluster, how.numAttrs = 1;
  CHECK(cudaOccupancyMaxActiveClusters(&clusters, put<30>, &how));
  printf("%d %d %d %zu %d %d\n", blocks, grid, block, bytes, clusters, size);
}
void by_symbol() {
  cudaFunction_t function;
  int (*launch)(cudaFunction_t, int, int, int, int, int, int, int, cudaStream_t, void**, void**);
  CHECK(cudaGetFuncBySymbol(&function, address<13>()));
  CHECK(cudaGetDriverEntryPointByVersion("cuLaunchKernel", (void**)&launch, 12000, cudaEnableDefault));
  printf("%d\n", launch(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr)); show();
}
void get_kernel() {
  cudaKernel_t kernel;
  CHECK(cudaGetKernel(&kernel, put<14>));
  CHECK(cudaLaunchKernel((const void*)kernel, 1, 1, arguments, 0, stream)); show();
}
void graph_nodes() {
  auto graph = new_graph();
  auto node = add_node(graph, address<15>());
  auto other = node_of(address<16>()), third = node_of(address<17>());
  launch(instantiated(graph));
  CHECK(cudaGraphKernelNodeSetParams(node, &other));
  auto made = instantiated(graph);
  launch(made);
  CHECK(cudaGraphExecKernelNodeSetParams(made, node, &third));
  launch(made);
}
void generic_graph_nodes() {
  auto graph = new_graph();
  cudaGraphNode_t node;
  cudaGraphNodeParams parameters = {};
  describe(parameters, address<18>());
#if CUDART_VERSION >= 13000
  CHECK(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &parameters));
#else
  CHECK(cudaGraphAddNode(&node, graph, nullptr, 0, &parameters));
#endif
  launch(instantiated(graph));
  describe(parameters, address<19>());
  CHECK(cudaGraphNodeSetParams(node, &parameters));
  auto made = instantiated(graph);
  launch(made);
  describe(parameters, address<20>());
  CHECK(cudaGraphExecNodeSetParams(made, node, &parameters));
  launch(made);
}
void capture() {
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  put<21><<<1, 1, 0, stream>>>(out);
  count<<<1, 1, 0, stream>>>(out);
  CHECK(cudaStreamEndCapture(stream, &graph));
  auto made = instantiated(graph);
  launch(made);
  launch(made);
}
void symbols() {
  int values[] = {2, 3}, value;
  CHECK(cudaMemcpyToSymbol(factors, values, sizeof values));
  count<<<1, 1>>>(out);
  scale<<<1, 1>>>(out); show();
  CHECK(cudaMemcpyFromSymbol(&value, counter, sizeof value));
  printf("%d\n", value);
}
void symbols_in_streams() {
  int value = 9;
  CHECK(cudaMemcpyToSymbolAsync(factors, &value, sizeof value, sizeof value, cudaMemcpyHostToDevice, stream));
  CHECK(cudaMemcpyFromSymbolAsync(out, factors, sizeof value, sizeof value, cudaMemcpyDeviceToDevice, stream)); show();
  printf("%d", cudaMemcpyToSymbol(factors, &value, sizeof value, 2 * sizeof value));
  printf(" %d\n", cudaGetLastError());
}
void symbol_address() {
  void* place;
  size_t size;
  CHECK(cudaGetSymbolAddress(&place, seven));
  CHECK(cudaGetSymbolSize(&size, factors));
  CHECK(cudaMemset(place, 0, sizeof(int)));
  scale<<<1, 1>>>(out); show();
  printf("%zu\n", size);
}
void symbol_in_graph() {
  auto graph = new_graph();
  cudaGraphNode_t node;
  CHECK(cudaGraphAddMemcpyNodeFromSymbol(&node, graph, nullptr, 0, out, counter, sizeof(int), 0, cudaMemcpyDeviceToDevice));
  launch(instantiated(graph));
  const auto within = cudaMemcpyDeviceToDevice;
  CHECK(cudaGraphMemcpyNodeSetParamsToSymbol(node, factors, out, sizeof(int), sizeof(int), within));
  auto made = instantiated(graph);
  launch(made);
  CHECK(cudaGraphExecMemcpyNodeSetParamsFromSymbol(made, node, out, seven, sizeof(int), 0, within));
  launch(made);
  CHECK(cudaGraphExecMemcpyNodeSetParamsToSymbol(made, node, counter, out, sizeof(int), 0, within));
  launch(made);
  CHECK(cudaGraphMemcpyNodeSetParamsFromSymbol(node, out, factors, sizeof(int), sizeof(int), within));
  CHECK(cudaGraphAddMemcpyNodeToSymbol(&node, graph, &node, 1, seven, out, sizeof(int), 0, within));
  launch(instantiated(graph));
  scale<<<1, 1>>>(out); show();
}
void state_after_others() { put<22><<<1, 1>>>(out); show(); count<<<1, 1>>>(out); symbols(); put<22><<<1, 1>>>(out); show(); }
void function_statics() { write_function_static<<<1, 1>>>(out); read_function_static<<<1, 1>>>(out); show(); }
void lambda_statics() { write_lambda_static<0><<<1, 1>>>(out); read_lambda_static<0><<<1, 1>>>(out); show(); }
void virtual_calls() { make_shape<<<1, 1>>>(out); use_shape<<<1, 1>>>(out); show(); }
void function_addresses() { take_address<<<1, 1>>>(out); compare_address<<<1, 1>>>(out); show(); }
void to_cxx_file() { CHECK(launch_from_cxx(address<23>(), arguments)); show(); }
void from_cuda_file() { CHECK(cudaLaunchKernel(kernel_of_other_file(), 1, 1, arguments, 0, stream)); show(); }
void in_both_files() { put<25><<<1, 1>>>(out); show(); launch_in_other_file(out); show(); }
void threads() {
  std::vector<std::thread> all;
  for (int n = 0; n < 8; ++n) all.emplace_back([n] { n % 2 ? put<26><<<1, 1>>>(out + 1) : put<27><<<1, 1>>>(out); CHECK(cudaGetLastError()); });
  for (auto& each : all) each.join();
  show();
}
void each_gpu() {
  int gpus;
  CHECK(cudaGetDeviceCount(&gpus));
  for (int gpu = 0; gpu < gpus; ++gpu) {
    CHECK(cudaSetDevice(gpu));
    CHECK(cudaMalloc(&out, 64));
    put<28><<<1, 1>>>(out); show();
    count<<<1, 1>>>(out); show();
  }
}
void after_reset() { each_gpu(); CHECK(cudaDeviceReset()); each_gpu(); }
void at_exit() { atexit([] { put<29><<<1, 1>>>(out); show(); }); }

#define WAY(name) {#name, name}
int main(int, char** words) {
  std::map<std::string, void (*)()> ways = {
      WAY(chevrons), WAY(odd_names), WAY(literals), WAY(launch_kernel), WAY(launch_ex), WAY(launch_cooperative),
      WAY(bad_launch), WAY(set_attribute), WAY(get_attributes), WAY(occupancy), WAY(by_symbol), WAY(get_kernel),
      WAY(graph_nodes), WAY(generic_graph_nodes), WAY(capture), WAY(symbols), WAY(symbol_address), WAY(symbol_in_graph),
      WAY(symbols_in_streams),
      WAY(state_after_others), WAY(function_statics), WAY(lambda_statics), WAY(virtual_calls), WAY(function_addresses),
      WAY(to_cxx_file), WAY(from_cuda_file), WAY(in_both_files), WAY(threads), WAY(each_gpu), WAY(after_reset), WAY(at_exit),
  };
  CHECK(cudaMalloc(&out, 64));
  CHECK(cudaMemset(out, 0, 64));
  CHECK(cudaStreamCreate(&stream));
  ways.at(words[1])();
}
