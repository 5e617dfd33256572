#include "csrc/torch/view_geometry.h"

#include "csrc/torch/exclusive.h"
#include "csrc/torch/words.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxKnownViews = 1 << 12, kMaxKeptResults = 8;

// False unless it is None, an integer or a list of integers.
bool AddIntegers(Words& key, const c10::IValue& argument) {
  key.Add(uint64_t(argument.tag));
  if (argument.isInt()) key.Add(uint64_t(argument.toInt()));
  if (!argument.isList()) return argument.isInt() || argument.isNone();
  at::ArrayRef<c10::IValue> items = argument.toListRef();
  key.Add(items.size());
  return std::all_of(items.begin(), items.end(),
                     [&](const c10::IValue& item) { return AddIntegers(key, item); });
}

ViewGeometry OnMeta(const c10::OperatorHandle& op, const OperatorCall& call, Tensor source) {
  torch::jit::Stack stack(call.stack.begin() + call.first, call.stack.end());
  stack[0] = source;
  Bare bare;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  if (stack[0].isTensor()) return {std::move(source), {stack[0].toTensor()}};
  std::vector<Tensor> results = stack[0].toTensorVector();
  return {std::move(source), {results.begin(), results.end()}};
}

}  // namespace

ViewGeometry GeometryOfViews(const c10::OperatorHandle& op, const OperatorCall& call,
                             const Wrapper& source) {
  // Never destroyed, since a thread may trace while the process ends.
  static auto& known = *new ByWords<ViewGeometry>(kMaxKnownViews);
  Exclusive exclusive;
  const View* view = ViewOf(source);
  const Tensor& described = view ? view->geometry : source.value_;
  Words key;
  key.Add(reinterpret_cast<uintptr_t>(op.operatorDef_));
  key.Add(uint64_t(described.scalar_type()) << 1 | bool(view));
  key.Add(described.sizes());
  if (view) {
    key.Add(described.strides());
    key.Add(uint64_t(described.storage_offset()));
    key.Add(described.storage().nbytes());
  }
  for (size_t i = 1; i < call.size(); ++i) {
    if (!AddIntegers(key, call[i])) return OnMeta(op, call, GeometryOf(source));
  }
  if (const ViewGeometry* found = known.Find(key)) return *found;
  ViewGeometry geometry = OnMeta(op, call, GeometryOf(source));
  if (geometry.results.size() <= kMaxKeptResults) known.Put(key, geometry);
  return geometry;
}

}  // namespace torch_xla_triton::tensors
