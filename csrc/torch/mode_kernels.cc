// Shows a `TorchDispatchMode` or a DTensor the operators and tensors that it would see on CUDA.
// dispatch/user_modes.py says why it does not by itself.
#include <Python.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <string_view>

#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {
namespace {

using Modes = c10::impl::TorchDispatchModeTLS;

// A compiler's modes and `torch.func` both rely on their place after functionalization. But
// `make_fx` by itself is given real tensors, and would not know them again as bare values.
bool IsUsersModeNext(c10::DispatchKeySet keys) {
  int64_t users_modes = Modes::get_state().stack_.size() +
                        Modes::get_mode(c10::impl::TorchDispatchModeKey::PROXY).has_value();
  return keys.has(c10::DispatchKey::Python) && users_modes && users_modes == Modes::stack_len() &&
         !keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode) &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Functionalize);
}

bool IsOnXla(const c10::IValue& argument) {
  if (argument.isDevice()) return argument.toDevice().is_xla();
  if (argument.isTensor()) return Followed(argument.toTensor());
  if (!argument.isList()) return false;
  return std::any_of(argument.toListRef().begin(), argument.toListRef().end(), IsOnXla);
}

using Interpreter = const c10::impl::PyInterpreter*;

// Null unless the argument is or holds a DTensor.
Interpreter OwnerOfDTensor(const c10::IValue& argument) {
  if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef())
      if (Interpreter owner = OwnerOfDTensor(element)) return owner;
  }
  if (!argument.isTensor() || !argument.toTensor().key_set().has(c10::DispatchKey::Python))
    return nullptr;
  auto* slot = argument.toTensor().unsafeGetTensorImpl()->pyobj_slot();
  PyObject* object = slot->_unchecked_untagged_pyobj();
  bool is_dtensor = object && std::string_view(Py_TYPE(object)->tp_name) == "DTensor";
  return is_dtensor ? slot->pyobj_interpreter() : nullptr;
}

// Null if the call has to be functionalized first.
Interpreter WhoGoesFirst(const OperatorCall& call) {
  auto begin = call.stack.begin() + call.first, end = call.stack.end();
  if (!call.keys.has(c10::DispatchKey::Python) || std::none_of(begin, end, IsOnXla)) return nullptr;
  if (IsUsersModeNext(call.keys))
    return &Modes::get_stack_at(Modes::stack_len() - 1)->pyinterpreter();
  if (Modes::stack_len() ||
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Functionalize))
    return nullptr;
  // Beside a plain XLA tensor, a DTensor's result would be wrapped, and be a DTensor no more.
  auto found = std::find_if(begin, end, OwnerOfDTensor);
  return found == end ? nullptr : OwnerOfDTensor(*found);
}

void ShowToMode(const OperatorCall& call) {
  Interpreter python = WhoGoesFirst(call);
  if (!python) return call.PassOn();
  // As PyTorch does for a mode, except that the operators which it calls are functionalized.
  c10::impl::ExcludeDispatchKeyGuard earlier_keys(
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Functionalize)
          .add(c10::DispatchKey::Functionalize));
  (*python)->dispatch(call.op, &call.stack);
}

}  // namespace

void ShowToModes(const std::string& name, c10::DispatchKey key) { Override(name, key, ShowToMode); }

}  // namespace torch_xla_triton::tensors
