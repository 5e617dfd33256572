#include "csrc/torch/repeats.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/lazy/core/config.h>
#include <torch/csrc/lazy/core/metrics.h>

#include "csrc/torch/argument_checks.h"
#include "csrc/torch/autocast_kernels.h"
#include "csrc/torch/boundaries.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/meta_runs.h"
#include "csrc/torch/modes.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxTraces = 1 << 13, kMaxSightings = 1 << 16, kMaxOperands = 64;
// The first call is not worth a trace, since a number that changes makes each call a first one.
// The second may still meet work that is done only once.
constexpr int kFirstAttempt = 2, kLastAttempt = 4;

// Never destroyed, since a thread may trace while the process ends.
auto& traces = *new ByWords<std::shared_ptr<const Trace>>(kMaxTraces);
// By a key's digest.
auto& sightings = *new ska::flat_hash_map<uint64_t, int>;

bool IsWorthAttempt(uint64_t digest) {
  if (sightings.size() == kMaxSightings) sightings.clear();
  int& count = sightings[digest];
  return count < kLastAttempt && ++count >= kFirstAttempt;
}

// On CUDA, such a tensor stands for a number.
bool IsNumberOnHost(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                        c10::DispatchKey::ADInplaceOrView,
                                        c10::DispatchKey::AutocastCPU});
  return kPlain.isSupersetOf(tensor.key_set()) && tensor.is_cpu() && !tensor.dim() &&
         tensor.itemsize() <= sizeof(uint64_t) && tensor.has_storage() && tensor.storage().data();
}

// Changes with each write to an operand.
size_t WritesTo(const Tensor& tensor) {
  if (const Wrapper* wrapper = Followed(tensor))
    return StorageOf(*wrapper).generation_ + StorageOf(*wrapper).updates_.size();
  // The call's operands keep the old node alive, so a new one has another address.
  return reinterpret_cast<uintptr_t>(LazyStateOf(tensor)->ir_value.node.get());
}

bool HasTangent(const c10::IValue& argument) {
  if (argument.isTensor()) return argument.toTensor()._fw_grad(/*level=*/0).defined();
  return argument.isList() &&
         std::any_of(argument.toListRef().begin(), argument.toListRef().end(), HasTangent);
}

// Autograd has to see each operator that a layer above it calls, if it is to follow them.
void RepeatWithoutGradients(const OperatorCall& call) {
  if (at::GradMode::is_enabled() || call.keys.has_any(c10::python_ks) ||
      std::any_of(call.stack.begin() + call.first, call.stack.end(), HasTangent)) {
    return call.PassOn();
  }
  Exclusive exclusive;
  BeforeOperator();
  PassOnOrRepeat(call);
}

}  // namespace

CallKey::CallKey(const void* function) : is_complete_(MayUsePatterns()) {
  Add(reinterpret_cast<uintptr_t>(function));
  Add(uint64_t(c10::InferenceMode::is_enabled()));
}

void CallKey::Add(const c10::IValue& argument) {
  Add(uint64_t(argument.tag));
  if (argument.isTensor()) {
    Add(argument.toTensor());
  } else if (argument.isInt()) {
    Add(uint64_t(argument.toInt()));
  } else if (argument.isDouble()) {
    Add(c10::bit_cast<uint64_t>(argument.toDouble()));
  } else if (argument.isBool()) {
    Add(uint64_t(argument.toBool()));
  } else if (argument.isList()) {
    Add(argument.toListRef().size());
    for (const c10::IValue& item : argument.toListRef()) Add(item);
  } else if (argument.isString()) {
    std::string_view text = argument.toStringView();
    Add(text.size());
    for (size_t start = 0; start < text.size(); start += sizeof(uint64_t)) {
      uint64_t word = 0;
      text.copy(reinterpret_cast<char*>(&word), sizeof(word), start);
      Add(word);
    }
  } else if (argument.isDevice()) {
    AddDevice(argument.toDevice());
  } else {
    is_complete_ &= argument.isNone();
  }
}

void CallKey::Add(const Tensor& tensor) {
  if (!is_complete_) return;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  Add(impl.key_set().raw_repr());
  if (!tensor.defined()) return;
  Add(uint64_t(tensor.scalar_type()) | impl.is_wrapped_number() << 8 | impl.requires_grad() << 9);
  if (impl.key_set().has_any(c10::python_ks) || impl.has_named_tensor_meta() ||
      tensor.is_complex()) {
    is_complete_ = false;
  } else if (tensor.is_xla()) {
    tensors_.push_back(&tensor);
    AddDevice(tensor.device());
  } else if ((is_complete_ = IsNumberOnHost(tensor))) {
    uint64_t bits = 0;
    std::memcpy(&bits, tensor.const_data_ptr(), tensor.itemsize());
    Add(bits);
  }
}

void CallKey::AddDevice(c10::Device device) {
  is_complete_ &= device_.value_or(device) == device;
  device_ = device;
}

bool CallKey::AddValue(const Tensor& tensor) {
  Wrapper* wrapper = Followed(tensor);
  if (wrapper) wrapper->sync_();
  const View* view = wrapper ? ViewOf(*wrapper) : nullptr;
  Add(uint64_t(bool(view)) << 1 | IsLikeBase(view));
  if (view) {
    Add(view->geometry.strides());
    Add(reinterpret_cast<uintptr_t>(UnknownSince(*wrapper)));
  }
  XlaValue* value = WholeValue(wrapper ? wrapper->value_ : tensor);
  const torch::lazy::Value* node = value ? NodeOf(*value) : nullptr;
  if (!node) return false;
  // A trace cannot tell two operands apart that are one.
  auto first_equal = std::find_if(operands_.begin(), operands_.end(), [&](const auto& other) {
    return other.node == node->node && other.index == node->index;
  });
  const XlaState& state = WholeState(*value);
  const bool is_known = value->get_backend_meta();
  are_all_known_ &= is_known;
  Add(uint64_t(first_equal - operands_.begin()) | uint64_t(XlaTypeOf(*node)) << 8 |
      uint64_t(state.type.value_or(at::ScalarType::Undefined)) << 16 | uint64_t(is_known) << 24 |
      uint64_t(uint8_t(state.device.type())) << 32 | uint64_t(state.device.ordinal()) << 40);
  Add(value->sizes());
  operands_.push_back(*node);
  return true;
}

void CallKey::AddModes(c10::DispatchKeySet keys) {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  // A mode has to see the operators that this one calls.
  constexpr c10::DispatchKeySet kOfModes =
      c10::python_ks |
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                           c10::DispatchKey::PreDispatch, c10::DispatchKey::Tracer});
  is_complete_ &= !((keys | local.included_).raw_repr() & kOfModes.raw_repr()) &&
                  !at::impl::torch_function_mode_enabled();
  if (!is_complete_) return;
  Add(keys.raw_repr());
  Add(local.included_.raw_repr());
  Add(local.excluded_.raw_repr());
  uint64_t modes = OperatorModes();
  for (bool flag :
       {at::GradMode::is_enabled(), at::globalContext().userEnabledCuDNN(), AreArgumentsChecked(),
        FLAGS_torch_lazy_all_numbers_special_scalars, FLAGS_torch_lazy_handle_special_scalars}) {
    modes = modes << 1 | flag;
  }
  Add(modes << 8 | uint64_t(at::autocast::get_autocast_dtype(at::kXLA)));
}

Results CallKey::Call(c10::function_ref<Results()> trace_in_full) {
  if (!is_complete_ || tensors_.size() > kMaxOperands) return trace_in_full();
  // Only now, since a copy to the host may have no need of a view's value.
  for (const Tensor* tensor : tensors_) {
    if (!AddValue(*tensor)) return trace_in_full();
  }
  // If the host knows all operands, it may know the result too. See Note [Known values].
  if (are_all_known_) return trace_in_full();
  if (const auto* trace = traces.Find(*this)) {
    TORCH_LAZY_COUNTER("TritonRepeatedOperators", 1);
    return (*trace)->Repeat(operands_);
  }
  if (!IsWorthAttempt(digest())) return trace_in_full();
  // A kernel drops its arguments from the stack.
  std::vector<std::pair<Tensor, size_t>> writes;
  for (const Tensor* tensor : tensors_) writes.emplace_back(*tensor, WritesTo(*tensor));
  Tracing tracing;
  Results results = trace_in_full();
  // Some operators, such as `native_batch_norm`, write without saying so.
  for (const auto& [tensor, before] : writes) tracing.is_repeatable &= WritesTo(tensor) == before;
  if (auto trace = Trace::Take(tracing, operands_, results)) {
    traces.Put(*this, std::move(trace));
    sightings.erase(digest());
  }
  return results;
}

void PassOnOrRepeat(const OperatorCall& call) {
  if (!call.keys.has_backend(c10::BackendComponent::XLABit)) return call.PassOn();
  Exclusive exclusive;
  CallKey key(&call.before);
  key.AddModes(call.keys);
  for (size_t i = 0; i < call.size(); ++i) key.Add(call[i]);
  const bool gives_list = call.op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType;
  Results results = key.Call([&] {
    call.PassOn();
    Results given;
    // A kernel in Python gives None for a result that was not asked for.
    for (const c10::IValue& result :
         gives_list ? call[0].toListRef() : c10::ArrayRef(call.stack).slice(call.first)) {
      given.push_back(result.isNone() ? Tensor() : result.toTensor());
    }
    return given;
  });
  if (gives_list) return call.Return(c10::List<Tensor>(at::TensorList(results)));
  call.stack.resize(call.first);
  for (Tensor& result : results) call.stack.emplace_back(std::move(result));
}

}  // namespace torch_xla_triton::tensors

void torch_xla_triton::python::BindRepeats(pybind11::module_& module) {
  using namespace tensors;
  module.def("prepare_repeats", [](const std::string& path) {
    Tracing::WatchNumbers(path);
    MakeInputsAfterPatterns(path);
  });
  module.def("repeat_calls", [](const std::string& name, const std::string& key) {
    Override(name, c10::parseDispatchKey(key),
             key == "AutogradXLA" ? RepeatWithoutGradients : PassOnOrRepeat);
  });
  module.def("skip_repeated_meta_runs", SkipRepeatedMetaRuns);
  module.def("allow_repeats", AllowPatterns);
  DefineLocked(module, "forget_repeats", [] {
    traces.Clear();
    sightings.clear();
  });
  module.attr("note_unrepeatable") = Builtin<0>("note_unrepeatable", [] {
    NoteUnrepeatable();
    return py::none();
  });
}
