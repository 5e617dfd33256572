// Shows a `TorchDispatchMode` the operators and tensors that it would see on CUDA.
// dispatch/user_modes.py says why it does not by itself.
#include <c10/core/impl/TorchDispatchModeTLS.h>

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

void ShowToMode(const OperatorCall& call) {
  if (!IsUsersModeNext(call.keys) ||
      std::none_of(call.stack.begin() + call.first, call.stack.end(), IsOnXla)) {
    return call.PassOn();
  }
  // As PyTorch does for a mode, except that the operators which it calls are functionalized.
  c10::impl::ExcludeDispatchKeyGuard earlier_keys(
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Functionalize)
          .add(c10::DispatchKey::Functionalize));
  Modes::get_stack_at(Modes::stack_len() - 1)->pyinterpreter()->dispatch(call.op, &call.stack);
}

}  // namespace

void ShowToModes(const std::string& name, c10::DispatchKey key) { Override(name, key, ShowToMode); }

}  // namespace torch_xla_triton::tensors
