#include "csrc/torch/meta_runs.h"

#include "csrc/torch/exclusive.h"
#include "csrc/torch/kernels.h"
#include "csrc/torch/words.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxPassedRuns = 1 << 13;

// False unless it is a plain meta tensor, a real number or None.
bool AddMetaArgument(Words& key, const c10::IValue& argument) {
  key.Add(uint64_t(argument.tag));
  if (argument.isTensor()) {
    const c10::TensorImpl& tensor = *argument.toTensor().unsafeGetTensorImpl();
    if (typeid(tensor) != typeid(c10::TensorImpl) || !tensor.is_meta() ||
        tensor.is_python_dispatch() || tensor.has_symbolic_sizes_strides_) {
      return false;
    }
    key.Add(uint64_t(argument.toTensor().scalar_type()) << 1 | tensor.is_wrapped_number());
    key.Add(tensor.sizes());
    key.Add(tensor.strides());
  } else if (argument.isDouble()) {
    key.Add(c10::bit_cast<uint64_t>(argument.toDouble()));
  } else if (argument.isInt() || argument.isBool()) {
    key.Add(uint64_t(argument.toScalar().toLong()));
  } else {
    return argument.isNone();
  }
  return true;
}

void RunUnlessPassed(const OperatorCall& call) {
  // Never destroyed, since a thread may trace while the process ends.
  static auto& passed = *new ByWords<bool>(kMaxPassedRuns);
  if (!Exclusive::IsHeld()) return call.PassOn();
  Words key;
  key.Add(reinterpret_cast<uintptr_t>(&call.before));
  key.Add(uint64_t(c10::get_default_dtype_as_scalartype()));
  for (size_t i = 0; i < call.size(); ++i) {
    if (!AddMetaArgument(key, call[i])) return call.PassOn();
  }
  if (passed.Find(key)) return call.Return(call[0]);
  call.PassOn();
  passed.Put(key, true);
}

}  // namespace

void SkipRepeatedMetaRuns(const std::string& name) {
  Override(name, c10::DispatchKey::Meta, RunUnlessPassed);
}

}  // namespace torch_xla_triton::tensors
