#include "csrc/torch/lazy_graph.h"

#include <torch/csrc/autograd/python_variable.h>

namespace torch_xla_triton::python {
namespace {

// Whether a value's XLA type is known to be its dtype's, in a flag that only Caffe2 used.
bool HasOwnType(const Tensor& value) { return value.unsafeGetTensorImpl()->reserved_; }
void NoteOwnType(const Tensor& value) { value.unsafeGetTensorImpl()->reserved_ = true; }

}  // namespace

const Tensor& Unpack(py::handle object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

std::vector<Tensor> UnpackAll(py::handle objects) {
  std::vector<Tensor> tensors;
  for (py::handle object : objects) tensors.push_back(Unpack(object));
  return tensors;
}

tensors::Wrapper& UnpackWrapper(py::handle object) {
  tensors::Wrapper* wrapper = tensors::Followed(Unpack(object));
  if (!wrapper) throw py::type_error("expected an XLA tensor of a fixed size");
  return *wrapper;
}

const Tensor& ValueOf(py::handle object) {
  const Tensor& tensor = Unpack(object);
  if (!tensor.key_set().has(c10::DispatchKey::Functionalize)) return tensor;
  auto& wrapper = *static_cast<tensors::Wrapper*>(tensor.unsafeGetTensorImpl());
  wrapper.sync_();
  return wrapper.value();
}

py::object Wrap(const Tensor& tensor) { return Own(THPVariable_Wrap(tensor)); }

LazyGraph::LazyGraph(const py::kwargs& given)
    : operation_(given["operation"]),
      element_type_(given["element_type"]),
      convert_(given["convert"]),
      in_eager_mode_(given["in_eager_mode"]),
      add_node_(given["add_node"]),
      add_and_run_node_(given["add_and_run_node"]) {}

py::list LazyGraph::Add(py::handle computation, py::handle type_names, py::list operands) const {
  if (operands.size() != py::len(type_names)) throw py::value_error("wrong number of operands");
  for (size_t i = 0; i < operands.size(); ++i) {
    py::handle operand = PyList_GET_ITEM(operands.ptr(), i);
    if (HasOwnType(ValueOf(operand))) continue;
    if (py::handle name = Item(type_names, i); Call(element_type_, operand).equal(name)) {
      NoteOwnType(ValueOf(operand));
    } else {
      operands[i] = Call(convert_, operand, name);
    }
  }
  py::handle add = IsTrue(Call(in_eager_mode_)) ? add_and_run_node_ : add_node_;
  py::list results = Call(add, operation_, operands, computation);
  for (py::handle result : results) {
    // An integer may be unsigned, which torch_xla does not say.
    if (const Tensor& value = ValueOf(result); value.is_floating_point()) NoteOwnType(value);
  }
  return results;
}

}  // namespace torch_xla_triton::python
