#include "csrc/torch/argument_checks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "csrc/torch/exclusive.h"
#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {
namespace argument_checks {
namespace {

using Overlap = at::MemOverlapStatus;

constexpr size_t kMaxAccepted = 1 << 16;
// Every dtype that has a sign holds the numbers up to this one.
constexpr double kSmallNumber = 127;
// The elements of the memory that a miniature's overlapping tensors share.
constexpr int64_t kSharedMemory = 4096;

// False inside an operator, whose calls are ours or torch_xla's.
thread_local bool is_checking = true;
// The digests of the calls that have passed. Only used under the lock.
auto& accepted = *new ska::flat_hash_set<uint64_t>;

// How one operator is checked. _tensors.pyi describes the fields.
struct Plan {
  bool on_meta, on_python_meta;
  int64_t miniature_size;
  std::vector<std::pair<size_t, int64_t>> limits;
  pybind11::handle is_certain, own_check;
};

// What PyTorch would find for two tensors on CUDA, short of the cases that it leaves open.
// `grown` is the geometry that `written` is about to get, if any.
Overlap OverlapOf(const Wrapper& written, const Wrapper* other, const Tensor& grown = {}) {
  if (!other || &StorageOf(written) != &StorageOf(*other)) return Overlap::No;
  if (other == &written) return Overlap::Full;
  if (RootOf(written) != RootOf(*other) || UnknownSince(written)) return Overlap::No;
  Tensor first = grown.defined() ? grown : GeometryOf(written), second = GeometryOf(*other);
  if (!first.is_non_overlapping_and_dense() || !second.is_non_overlapping_and_dense())
    return Overlap::No;
  auto bytes = [](const Tensor& tensor) {
    size_t start = tensor.storage_offset() * tensor.itemsize();
    return std::pair(start, start + tensor.nbytes());
  };
  auto ours = bytes(first), theirs = bytes(second);
  if (std::max(ours.first, theirs.first) >= std::min(ours.second, theirs.second))
    return Overlap::No;
  return ours == theirs && first.strides() == second.strides() ? Overlap::Full : Overlap::Partial;
}

bool RepeatsElements(const Wrapper& wrapper) {
  const View* view = ViewOf(wrapper);
  return view && at::has_internal_overlap(view->geometry) == at::MemOverlap::Yes;
}

void RefuseRepeats(const c10::IValue& out) {
  if (out.isList()) {
    for (const c10::IValue& item : out.toListRef()) RefuseRepeats(item);
  } else if (const Wrapper* wrapper = out.isTensor() ? Followed(out.toTensor()) : nullptr) {
    if (const View* view = ViewOf(*wrapper)) at::assert_no_internal_overlap(view->geometry);
  }
}

// Sums up all that decides whether PyTorch takes a call.
struct Digest {
  Digest(const OperatorCall& call, const Wrapper* written) : written(written) {
    Mix(reinterpret_cast<uintptr_t>(&call.op.schema()));
    Mix(uint64_t(c10::get_default_dtype_as_scalartype()));
    Mix(has_overlap = written && RepeatsElements(*written));
  }

  void Mix(uint64_t word) { of_kinds = Mixed(of_kinds, word); }

  void Add(const c10::IValue& value, bool is_scalar) {
    Mix(uint64_t(value.tag));
    if (value.isTensor()) {
      if (value.toTensor().defined()) AddTensor(value.toTensor());
    } else if (value.isDouble()) {
      AddNumber(value.toDouble());
    } else if (value.isInt()) {
      is_scalar ? AddNumber(value.toInt()) : Mix(value.toInt());
    } else if (value.isBool()) {
      Mix(value.toBool());
    } else if (value.isString()) {
      Mix(std::hash<std::string_view>()(value.toStringView()));
    } else if (value.isList()) {
      Mix(value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) Add(item, is_scalar);
    } else if (value.isSymInt() || value.isSymFloat() || value.isSymBool()) {
      is_plain = false;
    }
  }

  const Wrapper* const written;
  // The first knows a size only up to 2, as a miniature does. The second adds the true sizes.
  uint64_t of_kinds = 0, of_sizes = 0;
  // False for a compiler's stand-ins, subclasses and sparse tensors.
  bool is_plain = true;
  bool has_overlap;
  // Whether another tensor is in the storage that is written.
  bool has_neighbor = false;

 private:
  static uint64_t Mixed(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    return (digest ^ (digest >> 29)) + 1;
  }

  void AddTensor(const Tensor& tensor) {
    const Wrapper* wrapper = Followed(tensor);
    is_plain &=
        wrapper || ((tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == at::kStrided &&
                    !tensor.is_nested() && !tensor.is_quantized() &&
                    !tensor.key_set().has(c10::DispatchKey::Python) &&
                    !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides_);
    if (!is_plain) return;
    Overlap overlap = written ? OverlapOf(*written, wrapper) : Overlap::No;
    has_overlap |= overlap == Overlap::Partial || (overlap == Overlap::Full && seen_whole++);
    has_neighbor |=
        written && wrapper && wrapper != written && &StorageOf(*wrapper) == &StorageOf(*written);
    at::IntArrayRef sizes = tensor.sizes();
    Mix(uint64_t(tensor.scalar_type()) | uint64_t(overlap) << 8 | sizes.size() << 16 |
        uint64_t(tensor.unsafeGetTensorImpl()->is_wrapped_number()) << 32);
    for (int64_t size : sizes) {
      Mix(std::min<int64_t>(size, 2));
      of_sizes = Mixed(of_sizes, size);
    }
  }

  // A rate that changes in every step is checked once. A small number can only be refused for how
  // it compares with 0, 1 or the number before it.
  void AddNumber(double number) {
    if (!(std::abs(number) <= kSmallNumber)) Mix(c10::bit_cast<uint64_t>(number));
    for (double bound : {0., 1., last_number}) Mix((number > bound) + 2 * (number < bound));
    last_number = number;
  }

  double last_number = 0;
  int seen_whole = 0;
};

// The call's arguments on another device, with what `make` gives for each tensor.
template <typename Make>
c10::IValue StandIn(const c10::IValue& value, c10::Device place, const Make& make) {
  if (value.isDevice()) return place;
  if (value.isTensor()) {
    const Tensor& tensor = value.toTensor();
    return !tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor
                                                                                  : make(tensor);
  }
  if (!value.isList()) return value;
  c10::impl::GenericList items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, StandIn(items.get(i), place, make));
  return items;
}

c10::IValue Limited(const c10::IValue& value, int64_t limit) {
  if (value.isInt()) return std::clamp<int64_t>(value.toInt(), -1, limit);
  if (!value.isList()) return value;
  c10::impl::GenericList items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, Limited(items.get(i), limit));
  return items;
}

// The oldest kernel, which Python's may have replaced. Null unless it is from that file of ATen's.
const c10::KernelFunction* BuiltInKernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                                         const char* file) {
  const auto& kernels = op.operatorDef_->op.kernels_;
  auto found = kernels.find(key);
  if (found == kernels.end() || found->second.empty()) return nullptr;
  const auto& oldest = found->second.back();
  return oldest.debug.find(file) == std::string::npos ? nullptr : &oldest.kernel;
}

struct Failure {
  std::exception_ptr error;
  std::string message;
  explicit operator bool() const { return bool(error); }
};

// With no `kernel`, the dispatcher chooses one. Nothing of the caller's modes takes part.
Failure Try(const c10::OperatorHandle& op, torch::jit::Stack stack,
            const c10::KernelFunction* kernel = nullptr) {
  struct Silent final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard warnings(&silent);
  using Functions = at::impl::PythonTorchFunctionTLS;
  auto restore = c10::make_scope_exit(
      [before = Functions::get_disabled_state()] { Functions::set_disabled_state(before); });
  Functions::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  // A boxed call drops its arguments before it takes several `out=` results from among them.
  const torch::jit::Stack arguments = stack;
  try {
    kernel ? kernel->callBoxed(op, c10::DispatchKeySet(c10::DispatchKey::Meta), &stack)
           : op.callBoxed(&stack);
  } catch (const c10::Error& error) {
    return {std::current_exception(), error.what_without_backtrace()};
  } catch (pybind11::error_already_set& error) {
    pybind11::gil_scoped_acquire gil;
    if (!error.matches(PyExc_Exception)) throw;
    return {std::current_exception(), pybind11::repr(error.value())};
  } catch (const std::exception& error) {
    pybind11::gil_scoped_acquire gil;
    PyErr_Clear();
    return {std::current_exception(), error.what()};
  }
  return {};
}

class Checker {
 public:
  Checker(const c10::OperatorHandle& op, Plan plan) : plan_(std::move(plan)) {
    using Key = c10::DispatchKey;
    shared_ = plan_.on_meta ? BuiltInKernel(op, Key::Meta, "RegisterMeta") : nullptr;
    for (Key key : {Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional}) {
      if (!composite_ && !op.hasKernelForDispatchKey(Key::CPU))
        composite_ = BuiltInKernel(op, key, "RegisterComposite");
    }
    const auto& parameters = op.schema().arguments();
    for (size_t i = 0; i < parameters.size(); ++i) {
      const c10::Argument& parameter = parameters[i];
      is_scalar_.push_back(parameter.type()->str().rfind("Scalar", 0) == 0);
      if (parameter.name() == "generator") generator_ = i;
      if (parameter.is_out()) outs_.push_back(i);
      if (!written_ && parameter.alias_info() && parameter.alias_info()->isWrite()) written_ = i;
    }
  }

  void operator()(const OperatorCall& call) const {
    if (!is_checking || !call.keys.has_backend(c10::BackendComponent::XLABit)) return call.PassOn();
    is_checking = false;
    auto restore = c10::make_scope_exit([] { is_checking = true; });
    for (size_t position : outs_) RefuseRepeats(call[position]);
    if (shared_ || plan_.miniature_size || !plan_.own_check.is_none()) Check(call);
    call.PassOn();
  }

 private:
  void Check(const OperatorCall& call) const {
    Exclusive exclusive;
    bool writes = written_ && call[*written_].isTensor();
    Digest digest(call, writes ? Followed(call[*written_].toTensor()) : nullptr);
    for (size_t i = 0; i < is_scalar_.size(); ++i) digest.Add(call[i], is_scalar_[i]);
    uint64_t whole = digest.of_kinds + digest.of_sizes;
    if (!digest.is_plain) return;
    if (digest.has_neighbor && shared_ && !outs_.empty()) RefuseGrowth(call, *digest.written);
    if (accepted.count(whole)) return;

    Bare bare;
    if (shared_) RaiseIfCertain(Try(call.op, OnMeta(call), shared_), "meta");
    if (!IsClearedByOwnCheck(call)) {
      if (plan_.on_python_meta && !shared_ && IsSuspect(call))
        RaiseIfCertain(Try(call.op, OnCpu(call)), "cpu");
      if (plan_.miniature_size && !accepted.count(~digest.of_kinds))
        RaiseIfCertain(Try(call.op, Miniature(call, digest)), "miniature");
    }
    if (accepted.size() >= kMaxAccepted) accepted.clear();
    accepted.insert({whole, ~digest.of_kinds});
  }

  // An `out` that is too small grows in its storage, where it may come to cover an input.
  void RefuseGrowth(const OperatorCall& call, const Wrapper& out) const {
    Bare bare;
    torch::jit::Stack stack = OnMeta(call);
    Tensor result = stack[*written_].toTensor();
    if (Try(call.op, stack, shared_) || result.numel() <= out.numel()) return;
    int64_t start = out.storage_offset();
    Tensor grown = RowMajor({start + result.numel()}, result.scalar_type()).slice(0, start);
    for (size_t i = 0; i < *written_; ++i) {
      const Wrapper* input = call[i].isTensor() ? Followed(call[i].toTensor()) : nullptr;
      TORCH_CHECK(OverlapOf(out, input, grown) != Overlap::Partial,
                  "unsupported operation: some elements of the input tensor and the written-to "
                  "tensor refer to a single memory location. Please clone() the tensor before "
                  "performing the operation.");
    }
  }

  bool IsClearedByOwnCheck(const OperatorCall& call) const {
    if (plan_.own_check.is_none()) return false;
    pybind11::gil_scoped_acquire gil;
    pybind11::list arguments;
    for (c10::IValue& each : OnMeta(call))
      arguments.append(torch::jit::toPyObject(std::move(each)));
    return plan_.own_check(*arguments).ptr() == Py_True;
  }

  bool IsSuspect(const OperatorCall& call) const {
    pybind11::gil_scoped_acquire gil;
    // After a graph break, Dynamo would compile the meta kernel.
    auto set_hook = pybind11::module_::import("torch._C._dynamo.eval_frame").attr("set_eval_frame");
    auto restore = c10::make_scope_exit([&, hook = set_hook(pybind11::none())] { set_hook(hook); });
    return IsCertain(Try(call.op, OnMeta(call), composite_), "meta");
  }

  bool IsCertain(const Failure& failure, const char* trial) const {
    if (!failure) return false;
    pybind11::gil_scoped_acquire gil;
    return plan_.is_certain(trial, failure.message).cast<bool>();
  }

  void RaiseIfCertain(const Failure& failure, const char* trial) const {
    if (IsCertain(failure, trial)) std::rethrow_exception(failure.error);
  }

  template <typename Make>
  torch::jit::Stack StandIns(const OperatorCall& call, c10::Device place, const Make& make) const {
    torch::jit::Stack stack;
    for (size_t i = 0; i < call.size(); ++i) stack.push_back(StandIn(call[i], place, make));
    // The program's own generators must not advance.
    if (generator_)
      stack[*generator_] = place.is_cpu() ? at::detail::createCPUGenerator() : c10::IValue();
    return stack;
  }

  torch::jit::Stack OnMeta(const OperatorCall& call) const {
    return StandIns(call, at::kMeta, [](const Tensor& tensor) {
      return RowMajor(tensor.sizes(), tensor.scalar_type());
    });
  }

  static Tensor Zeros(at::IntArrayRef sizes, const Tensor& like) {
    return at::zeros(sizes, like.scalar_type());
  }

  // At the true sizes. Only what is written takes memory.
  torch::jit::Stack OnCpu(const OperatorCall& call) const {
    torch::jit::Stack stack = StandIns(call, at::kCPU, [](const Tensor& tensor) {
      return Zeros({}, tensor).expand(tensor.sizes());
    });
    for (size_t i = 0; i < stack.size(); ++i) {
      if (!call.op.schema().is_mutable({c10::SchemaArgType::input, i})) continue;
      stack[i] = StandIn(stack[i], at::kCPU, [](const Tensor& tensor) {
        return at::empty(tensor.sizes(), tensor.scalar_type());
      });
    }
    return stack;
  }

  // Tensors of a few zeros, which overlap as the true ones do.
  torch::jit::Stack Miniature(const OperatorCall& call, const Digest& digest) const {
    int64_t most = std::max<int64_t>(plan_.miniature_size, digest.has_overlap ? 2 : 1);
    auto sizes_of = [most](const Tensor& tensor) {
      at::DimVector sizes(tensor.sizes());
      for (int64_t& size : sizes) size = std::min(size, most);
      return sizes;
    };
    Tensor memory, written;
    auto in_memory = [&memory](at::IntArrayRef sizes, int64_t offset) {
      return memory.narrow(0, offset, c10::multiply_integers(sizes)).view(sizes);
    };
    if (digest.has_overlap) {
      const Tensor& original = call[*written_].toTensor();
      at::DimVector sizes = sizes_of(original);
      memory = Zeros({c10::multiply_integers(sizes) + kSharedMemory}, original);
      written = RepeatsElements(*digest.written) ? memory[0].expand(sizes) : in_memory(sizes, 1);
    }
    torch::jit::Stack stack = StandIns(call, at::kCPU, [&](const Tensor& tensor) {
      Tensor small = Zeros(sizes_of(tensor), tensor);
      Overlap overlap =
          written.defined() ? OverlapOf(*digest.written, Followed(tensor)) : Overlap::No;
      if (overlap == Overlap::No || small.dtype() != written.dtype()) return small;
      if (overlap == Overlap::Full) return small.sizes() == written.sizes() ? written : small;
      if (small.numel() > kSharedMemory) return small;
      // It starts just before the written tensor, unless it would then also end there.
      return in_memory(small.sizes(), small.numel() == 1);
    });
    for (auto [position, limit] : plan_.limits)
      stack[position] = Limited(stack[position], std::min(limit, most));
    return stack;
  }

  Plan plan_;
  // The C++ function that checks the arguments for CUDA too, and the kernel for all devices.
  const c10::KernelFunction *shared_ = nullptr, *composite_ = nullptr;
  // Whether each argument is a `Scalar`, as opposed to a size or a dimension.
  std::vector<char> is_scalar_;
  std::vector<size_t> outs_;
  // The first argument that is written, and the random generator.
  std::optional<size_t> written_, generator_;
};

}  // namespace
}  // namespace argument_checks

bool AreArgumentsChecked() { return argument_checks::is_checking; }

}  // namespace torch_xla_triton::tensors

void torch_xla_triton::python::BindArgumentChecks(pybind11::module_& module) {
  using namespace tensors::argument_checks;
  module.def("check_arguments",
             [](const std::string& name, const std::string& key, bool on_meta, bool on_python_meta,
                int64_t miniature_size, decltype(Plan::limits) limits, pybind11::object is_certain,
                pybind11::object own_check) {
               // The kernel outlives the interpreter, so it never lets go of the functions.
               Plan plan{on_meta,           on_python_meta,       miniature_size,
                         std::move(limits), is_certain.release(), own_check.release()};
               tensors::Override(name, c10::parseDispatchKey(key),
                                 Checker(tensors::FindOperator(name), std::move(plan)));
             });
  module.def("set_checking", [](bool value) { return std::exchange(is_checking, value); });
}
