#include "csrc/torch/optimizer_bindings.h"

#include <torch/csrc/autograd/python_variable.h>

#include "csrc/torch/lazy_graph.h"

namespace torch_xla_triton::python {
namespace {

// Whether its one number can be used where it lies. PyTorch's step counts are of this kind.
bool IsFloatInMemory(py::handle object) {
  const Tensor& tensor = Unpack(object);
  return THPVariable_CheckExact(object.ptr()) && tensor.is_cpu() &&
         tensor.scalar_type() == at::kFloat && tensor.layout() == at::kStrided &&
         tensor.numel() == 1 && !tensor.is_neg() && !tensor.is_inference() &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize) && !tensor._is_zerotensor();
}

py::list CountsAmong(py::iterable dictionaries) {
  py::list counts;
  for (py::handle dictionary : dictionaries) {
    for (auto [key, value] : py::cast<py::dict>(dictionary)) {
      if (THPVariable_Check(value.ptr()) && Unpack(value).is_cpu() && !Unpack(value).dim())
        counts.append(value);
    }
  }
  return counts;
}

py::list ReadCounts(py::iterable counts) {
  py::list numbers;
  for (py::handle count : counts) {
    numbers.append(IsFloatInMemory(count) ? py::float_(*Unpack(count).const_data_ptr<float>())
                                          : count.attr("item")());
  }
  return numbers;
}

void AdvanceCounts(py::iterable counts) {
  for (py::handle count : counts) {
    if (IsFloatInMemory(count)) {
      *Unpack(count).mutable_data_ptr<float>() += 1;
      Unpack(count).unsafeGetTensorImpl()->bump_version();
    } else {
      count.attr("add_")(1);
    }
  }
}

bool ArePlainFloats(py::iterable tensors) {
  for (py::handle tensor : tensors) {
    if (!THPVariable_CheckExact(tensor.ptr())) return false;
    if (!Unpack(tensor).is_xla() || !Unpack(tensor).is_floating_point()) return false;
  }
  return true;
}

}  // namespace

void BindOptimizerLoops(py::module_& module) {
  module.def("counts_among", CountsAmong);
  module.def("read_counts", ReadCounts);
  module.def("advance_counts", AdvanceCounts);
  module.def("are_plain_floats", ArePlainFloats);
}

}  // namespace torch_xla_triton::python
