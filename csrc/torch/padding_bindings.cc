#include "csrc/torch/padding_bindings.h"

#include <pybind11/stl.h>

#include "csrc/torch/exclusive.h"
#include "csrc/torch/known_values.h"
#include "csrc/torch/lazy_graph.h"
#include "csrc/torch/lazy_state.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::python {
namespace {

py::object WrapOrNone(const at::Tensor& tensor) {
  if (!tensor.defined()) return py::none();
  return Wrap(tensor);
}

// The hash of a constant that is repeated. That of a buffer would not cover its contents.
std::optional<torch::lazy::hash_t> HashOfFill(py::handle tensor) {
  auto state = tensors::LazyStateOf(ValueOf(tensor));
  if (!state || state->handle || !state->ir_value) return std::nullopt;
  const tensors::Node* leaf = state->ir_value.node.get();
  while (leaf->op().op == at::aten::expand) leaf = leaf->operands_[0].get();
  if (!leaf->operands_.empty() || tensors::BufferOf(leaf)) return std::nullopt;
  return state->ir_value.node->hash();
}

}  // namespace

void BindPadding(py::module_& module) {
  using namespace tensors;
  DefineLocked(module, "trimmed",
               [](py::handle padded, std::vector<int64_t> sizes, std::vector<int64_t> strides) {
                 return Wrap(Trimmed(ValueOf(padded), sizes, strides));
               });
  DefineLocked(module, "padded_value", [](py::handle tensor) {
    const Wrapper* wrapper = Followed(Unpack(tensor));
    return WrapOrNone(wrapper && IsLikeBase(ViewOf(*wrapper)) ? PaddedBase(*wrapper) : Tensor());
  });
  DefineLocked(module, "known_value",
               [](py::handle tensor) { return WrapOrNone(KnownValue(ValueOf(tensor))); });
  DefineLocked(module, "are_the_same_fill", [](py::handle first, py::handle second) {
    auto hash = HashOfFill(first);
    return hash && hash == HashOfFill(second);
  });
}

}  // namespace torch_xla_triton::python
