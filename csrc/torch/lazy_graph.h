// Adds a node to torch_xla's lazy graph, whose C++ is not exported: only its Python bindings are.
#pragma once

#include "csrc/torch/calls.h"
#include "csrc/torch/view.h"

namespace torch_xla_triton::python {

using at::Tensor;

// Raises a TypeError unless `object` is a tensor.
const Tensor& Unpack(py::handle object);
std::vector<Tensor> UnpackAll(py::handle objects);
// Raises a TypeError unless `object` is a real XLA tensor.
tensors::Wrapper& UnpackWrapper(py::handle object);
// The bare value, brought up to date first.
const Tensor& ValueOf(py::handle object);
py::object Wrap(const Tensor& tensor);

class LazyGraph {
 public:
  // _tensors.pyi describes `given`.
  explicit LazyGraph(const py::kwargs& given);

  // Gives bare values. `type_names` are the XLA types that the computation takes. An item of
  // `operands` that has another type is replaced by a converted one.
  std::vector<Tensor> Add(py::handle computation, py::handle type_names, py::list operands) const;

 private:
  // Such as "bf16". It may differ from the dtype.
  py::object TypeNameOf(py::handle operand) const;

  py::object operation_, element_type_, convert_, in_eager_mode_, add_node_, add_and_run_node_;
};

}  // namespace torch_xla_triton::python
