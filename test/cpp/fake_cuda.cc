// It shares no declaration with csrc/cuda/driver.h, so that a wrong layout or constant there shows.
#include "test/cpp/fake_cuda.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <iterator>
#include <mutex>
#include <sstream>

namespace fake_cuda {
namespace {

enum Result { kSuccess = 0, kInvalidValue = 1, kNoDevice = 100, kInvalidContext = 201 };

struct ErrorText {
  int result;
  const char* name;
  const char* description;
};

constexpr ErrorText kErrors[] = {
    {kInvalidValue, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {999, "CUDA_ERROR_UNKNOWN", "unknown error"},
};

struct LaunchAttribute {
  int id;
  char padding[4];
  Dim3 value;
  char rest_of_value[52];
};

struct LaunchConfig {
  Dim3 grid;
  Dim3 block;
  unsigned shared_bytes;
  int* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNodeParameters {
  Module* function;
  Dim3 grid;
  Dim3 block;
  unsigned shared_bytes;
  char** parameters;
  void** extra;
  void* kernel;
  void* context;
};

struct Node {
  size_t position;
  Launch launch;
};

// An executable is a copy of its graph.
using Graph = std::deque<Node>;

// A context and a stream are both a pointer to their device's ordinal.
int ordinals[] = {0, 1, 2, 3, 4, 5, 6, 7};
thread_local std::vector<int*> contexts;
std::mutex mutex;
History history;
float clock_milliseconds = 0;

std::string Variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

std::vector<int> Numbers(const std::string& text) {
  std::istringstream words(text);
  return {std::istream_iterator<int>(words), {}};
}

std::vector<int> Capabilities() { return Numbers(Variable("FAKE_CUDA_GPUS", "90 90")); }

int PlannedFailure(const std::string& function) {
  std::string plan = Variable("FAKE_CUDA_FAILURE", "");
  return plan.rfind(function + " ", 0) == 0 ? std::stoi(plan.substr(function.size())) : kSuccess;
}

std::vector<std::string> CopyParameters(const Module& function, char** parameters) {
  std::vector<std::string> copies;
  for (int size : Numbers(function.cubin)) copies.emplace_back(*parameters++, size);
  return copies;
}

int Describe(int result, const char* ErrorText::* field, const char** text) {
  for (const ErrorText& error : kErrors) {
    if (error.result != result) continue;
    *text = error.*field;
    return kSuccess;
  }
  *text = nullptr;
  return kInvalidValue;
}

}  // namespace

History& GetHistory() { return history; }

void Fail(const char* plan) { setenv("FAKE_CUDA_FAILURE", plan, 1); }

History& Reset() {
  for (const char* name : {"FAKE_CUDA_VERSION", "FAKE_CUDA_GPUS", "FAKE_CUDA_FAILURE"}) {
    unsetenv(name);
  }
  History fresh;
  fresh.modules.swap(history.modules);
  return history = std::move(fresh);
}

void* StreamOn(int device) { return &ordinals[device]; }

bool HasCurrentContext() { return !contexts.empty(); }

#define ENTER()                \
  std::lock_guard lock(mutex); \
  if (int failure = PlannedFailure(__func__)) return failure

#define ENTER_CONTEXT() \
  ENTER();              \
  if (contexts.empty()) return kInvalidContext

template <typename... Numbers>
int Note(std::string call, Numbers... numbers) {
  ((call += " " + std::to_string(numbers)), ...);
  history.nccl_calls.push_back(call);
  return kSuccess;
}

extern "C" {

int cuInit(unsigned) {
  ENTER();
  return Capabilities().empty() ? kNoDevice : kSuccess;
}

int cuDriverGetVersion(int* version) {
  ENTER();
  *version = std::stoi(Variable("FAKE_CUDA_VERSION", "13000"));
  return kSuccess;
}

int cuGetErrorName(int result, const char** text) {
  return Describe(result, &ErrorText::name, text);
}

int cuGetErrorString(int result, const char** text) {
  return Describe(result, &ErrorText::description, text);
}

int cuDeviceGetCount(int* count) {
  ENTER();
  *count = Capabilities().size();
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  ENTER();
  *device = ordinal;
  return size_t(ordinal) < Capabilities().size() ? kSuccess : kInvalidValue;
}

int cuDeviceGetName(char* name, int size, int device) {
  ENTER();
  std::strncpy(name, ("Fake GPU " + std::to_string(device)).c_str(), size);
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  ENTER();
  int capability = Capabilities().at(device);
  const std::map<int, int> h100 = {{12, 65536},           {13, 1980000}, {16, 132},
                                   {36, 2619000},         {37, 5120},    {75, capability / 10},
                                   {76, capability % 10}, {97, 232448},  {38, 50 << 20}};
  *value = h100.count(attribute) ? h100.at(attribute) : 0;
  return kSuccess;
}

int cuDeviceTotalMem_v2(size_t* bytes, int) {
  ENTER();
  *bytes = size_t(80) << 30;
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(int** context, int device) {
  ENTER();
  ++history.contexts_retained;
  *context = &ordinals[device];
  return kSuccess;
}

int cuCtxPushCurrent_v2(int* context) {
  ENTER();
  contexts.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(int** context) {
  ENTER_CONTEXT();
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

int cuModuleLoadData(Module** module, const char* cubin) {
  ENTER_CONTEXT();
  *module = &history.modules.emplace_back(Module{*contexts.back(), cubin, "", {}});
  return kSuccess;
}

int cuModuleGetFunction(Module** function, Module* module, const char* symbol) {
  ENTER_CONTEXT();
  module->symbol = symbol;
  *function = module;
  return kSuccess;
}

int cuFuncSetAttribute(Module* function, int attribute, int value) {
  ENTER_CONTEXT();
  function->attributes[attribute] = value;
  return kSuccess;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Module*, int threads, size_t) {
  ENTER_CONTEXT();
  *blocks = 2048 / threads;
  return kSuccess;
}

int cuLaunchKernelEx(const LaunchConfig* config, Module* function, char** parameters, void**) {
  ENTER_CONTEXT();
  if (*contexts.back() != function->device || *config->stream != function->device) {
    return kInvalidContext;
  }
  Launch launch{*function, config->stream, config->grid, config->block, config->shared_bytes, {},
                {}};
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    launch.attributes[config->attributes[i].id] = config->attributes[i].value;
  }
  launch.parameters = CopyParameters(*function, parameters);
  history.launches.push_back(std::move(launch));
  clock_milliseconds += kLaunchMilliseconds;
  return kSuccess;
}

int cuGraphCreate(Graph** graph, unsigned) {
  ENTER_CONTEXT();
  ++history.live_graphs;
  *graph = new Graph;
  return kSuccess;
}

int cuGraphDestroy(Graph* graph) {
  ENTER();
  --history.live_graphs;
  delete graph;
  return kSuccess;
}

int cuGraphAddKernelNode_v2(Node** node, Graph* graph, Node* const* after, size_t after_count,
                            const KernelNodeParameters* given) {
  ENTER_CONTEXT();
  bool is_chained = graph->empty() || (after_count == 1 && *after == &graph->back());
  if (!is_chained || given->extra || given->kernel || given->context) return kInvalidValue;
  Launch launch{*given->function,
                nullptr,
                given->grid,
                given->block,
                given->shared_bytes,
                {},
                CopyParameters(*given->function, given->parameters)};
  *node = &graph->emplace_back(Node{graph->size(), launch});
  return kSuccess;
}

int cuGraphKernelNodeSetAttribute(Node* node, int id, const Dim3* value) {
  ENTER_CONTEXT();
  node->launch.attributes[id] = *value;
  return kSuccess;
}

int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  ENTER_CONTEXT();
  ++history.live_graphs;
  *executable = new Graph(*graph);
  return kSuccess;
}

int cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }

int cuGraphExecKernelNodeSetParams_v2(Graph* executable, Node* node,
                                      const KernelNodeParameters* given) {
  ENTER_CONTEXT();
  ++history.node_updates;
  Launch& launch = executable->at(node->position).launch;
  launch.parameters = CopyParameters(*given->function, given->parameters);
  return kSuccess;
}

int cuGraphLaunch(Graph* executable, int* stream) {
  ENTER_CONTEXT();
  for (const Node& node : *executable) {
    if (*stream != node.launch.function.device) return kInvalidContext;
    history.launches.emplace_back(node.launch).stream = stream;
  }
  return kSuccess;
}

int cuStreamGetCtx(int* stream, int** context) {
  ENTER();
  *context = stream;
  return kSuccess;
}

int cuStreamSynchronize(int*) {
  ENTER();
  ++history.synchronizations;
  return kSuccess;
}

int cuMemcpyAsync(void* destination, const void* source, size_t size, int*) {
  ENTER_CONTEXT();
  std::memcpy(destination, source, size);
  return kSuccess;
}

int cuMemHostAlloc(void** address, size_t size, unsigned) {
  ENTER_CONTEXT();
  *address = new char[size];
  return kSuccess;
}

int cuMemsetD8Async(void* destination, unsigned char byte, size_t size, int*) {
  ENTER_CONTEXT();
  std::memset(destination, byte, size);
  return kSuccess;
}

int cuEventCreate(float** event, unsigned) {
  ENTER_CONTEXT();
  ++history.live_events;
  *event = new float;
  return kSuccess;
}

int cuEventDestroy_v2(float* event) {
  ENTER();
  --history.live_events;
  delete event;
  return kSuccess;
}

int cuEventRecord(float* event, int*) {
  ENTER();
  *event = clock_milliseconds;
  return kSuccess;
}

int cuEventSynchronize(float*) {
  ENTER();
  ++history.synchronizations;
  return kSuccess;
}

int cuEventElapsedTime(float* milliseconds, float* start, float* end) {
  ENTER();
  *milliseconds = *end - *start;
  return kSuccess;
}

int cuTensorMapEncodeTiled(void* map, int element_type, uint32_t rank, void* address,
                           const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                           const uint32_t*, int, int swizzle, int, int fill) {
  ENTER_CONTEXT();
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0) return kInvalidValue;
  std::memset(map, kTensorMapByte, 128);
  history.tensor_maps.push_back(
      {address, element_type, swizzle, fill, std::vector(sizes, sizes + rank),
       std::vector(strides, strides + rank - 1), std::vector(box, box + rank)});
  return kSuccess;
}

int ncclCommCount(const int* communicator, int* ranks) {
  *ranks = *communicator;
  return kSuccess;
}

int ncclGroupStart() { return Note("start"); }
int ncclGroupEnd() { return Note("end"); }

int ncclSend(uintptr_t address, size_t count, int, int peer, void*, void*) {
  return Note("send", address, count, peer);
}

int ncclRecv(uintptr_t address, size_t count, int, int peer, void*, void*) {
  return address ? Note("receive", address, count, peer) : kInvalidValue;
}

}  // extern "C"

void* LookUp(void* library, const char* name) { return dlsym(library, name); }

}  // namespace fake_cuda
