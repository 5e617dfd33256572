#include "csrc/torch/exclusive.h"

#include <c10/util/flat_hash_map.h>

#include <mutex>

#include "csrc/linking/imports.h"
#include "csrc/torch/boundaries.h"
#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr char kForked[] =
    "XLA tensors cannot be used in a process that was forked after XLA had started. Keep a "
    "DataLoader's data set on the CPU and move each batch with .to('xla'), or use num_workers=0. "
    "Start other processes with multiprocessing's 'spawn' method.";

// Never destroyed, since tensors outlive static objects.
std::mutex& the_lock = *new std::mutex;
thread_local int lock_depth = 0;
thread_local bool has_used_xla = false;
bool is_forked = false;

// Empty unless `failure` is a lack of memory. accelerate knows one by the words " out of memory.".
std::string AboutMemory(const std::string& failure) {
  const std::string start = "XLA out of memory. ";
  // torch_xla adds its own words in front of ours, and its stack behind.
  if (size_t ours = failure.find(start); ours != failure.npos)
    return failure.substr(ours, failure.find('\n', ours) - ours);
  for (const char* sign : {"RESOURCE_EXHAUSTED", "Out of memory"}) {
    if (size_t xlas = failure.find(sign); xlas != failure.npos) return start + failure.substr(xlas);
  }
  return "";
}

// torch_xla does not check an upload's status, so its error is that of reading a missing value.
bool IsFailedUpload(std::string_view failure) {
  return failure.find("Bad StatusOr access: RESOURCE_EXHAUSTED") != failure.npos;
}

template <typename Kernel>
void RunGuarded(Kernel kernel) {
  TORCH_CHECK(!is_forked, kForked);
  Exclusive exclusive;
  BeforeOperator();
  try {
    kernel();
  } catch (const std::exception& failure) {
    if (IsFailedUpload(failure.what())) std::rethrow_exception(AsTorchsError(failure.what()));
    throw;
  }
}

void GuardCall(const OperatorCall& call) {
  if (!call.keys.has_backend(c10::BackendComponent::XLABit)) return call.PassOn();
  RunGuarded([&] { call.PassOn(); });
}

c10::KernelFunction& functionalizing = *new c10::KernelFunction;

void GuardFallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  auto pass_on = [&] { functionalizing.callBoxed(op, keys, stack); };
  keys.has_backend(c10::BackendComponent::XLABit) ? RunGuarded(pass_on) : pass_on();
}

bool TakesDevice(const c10::FunctionSchema& schema) {
  return schema.argumentIndexWithName("device").has_value();
}

// No calling convention of Python's has more arguments, and on x86-64 all four are in registers.
using Entry = PyObject* (*)(PyObject*, void*, void*, void*);

// By the `self` that each is called with. Only used with the GIL.
auto& guarded_functions = *new ska::flat_hash_map<PyObject*, Entry>;

PyObject* GuardEntry(PyObject* self, void* first, void* second, void* third) {
  if (is_forked) return PyErr_Format(PyExc_RuntimeError, kForked);
  Exclusive exclusive;
  if (PyObject* result = guarded_functions.at(self)(self, first, second, third)) return result;
  pybind11::error_already_set failure;
  std::string message = pybind11::str(failure.value());
  if (IsFailedUpload(message)) {
    pybind11::object type = pybind11::module_::import("torch").attr("OutOfMemoryError");
    PyErr_SetString(type.ptr(), AboutMemory(message).c_str());
  } else {
    failure.restore();
  }
  return nullptr;
}

// Python ends a thread that asks for the GIL during shutdown. That unwinds C++ frames, and aborts.
[[noreturn]] void EndThread(void* result) {
  while (has_used_xla) pause();
  pthread_exit(result);
}

}  // namespace

void Exclusive::Acquire() {
  if (lock_depth++) return;
  has_used_xla = true;
  if (is_forked || the_lock.try_lock()) return;
  // The thread that has the lock may need the GIL before it lets go.
  WithoutGil waiting;
  the_lock.lock();
}

void Exclusive::Release() {
  if (!--lock_depth && !is_forked) the_lock.unlock();
}

bool Exclusive::IsHeld() { return lock_depth; }

bool Exclusive::IsOutermost() { return lock_depth == 1; }

void GuardOperators() {
  // Each XLA tensor is a wrapper, so all operators pass functionalization, except those that reach
  // XLA by their `device`. Composite ones only call others.
  constexpr auto kKey = c10::DispatchKey::Functionalize;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    const bool is_ours = name.getNamespace() == "torch_xla_triton";
    if (!op || (!is_ours && name.getNamespace() != "aten")) continue;
    std::string short_name = c10::toString(name).substr(is_ours ? 0 : std::strlen("aten::"));
    if (op->hasKernelForDispatchKey(kKey)) Override(short_name, kKey, GuardCall);
    if (!is_ours && op->hasKernelForDispatchKey(c10::DispatchKey::XLA) && TakesDevice(op->schema()))
      Override(short_name, c10::DispatchKey::XLA, GuardCall);
  }
  functionalizing =
      dispatcher.backendFallbackKernels_[c10::getDispatchTableIndexForDispatchKey(kKey)].kernel;
  dispatcher.deregisterFallback_(kKey);
  // Never destroyed, since that would take the kernel away.
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(
      kKey, c10::KernelFunction::makeFromBoxedFunction<GuardFallback>(), __FILE__));
}

void GuardFunction(pybind11::handle function) {
  if (!PyCFunction_Check(function.ptr())) throw pybind11::type_error("expected a built-in");
  auto& builtin = *reinterpret_cast<PyCFunctionObject*>(function.ptr());
  auto entry = reinterpret_cast<Entry>(reinterpret_cast<void*>(builtin.m_ml->ml_meth));
  guarded_functions[builtin.m_self] = entry;
  builtin.m_ml->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(GuardEntry));
}

void RefuseOperators() { is_forked = true; }

void StopOtherThreads() {
  Exclusive::Acquire();
  Dl_info python;
  dladdr(reinterpret_cast<void*>(Py_IsInitialized), &python);
  // The empty path is the program itself, where Python is not a library.
  bool is_library = dlopen(python.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  ReplaceImport(is_library ? python.dli_fname : "", "pthread_exit",
                reinterpret_cast<void*>(EndThread));
}

std::exception_ptr AsTorchsError(const std::string& failure, const std::string& advice) {
  std::string about_memory = AboutMemory(failure);
  if (about_memory.empty()) return std::make_exception_ptr(std::runtime_error(failure + advice));
  return std::make_exception_ptr(c10::OutOfMemoryError(about_memory + advice, nullptr));
}

}  // namespace torch_xla_triton::tensors
