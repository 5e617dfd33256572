// Sums up a launch's arguments, so that launch/shortcut.py can tell a launch that it has seen.
#pragma once

#include <string>
#include <vector>

#include "csrc/python/calls.h"

namespace torch_xla_triton::python {

struct Summary {
  // Equal only for launches that differ in nothing but their tensors' contents.
  std::string key;
  // The distinct ones, in order.
  std::vector<py::object> tensors, storages;
};

class Fingerprint {
 public:
  // _C.pyi describes `given`.
  explicit Fingerprint(py::kwargs given);

  // False if the launch is not plain.
  bool Summarize(py::handle function, Arguments arguments, Summary& summary) const;

 private:
  bool AddValue(py::handle value, Summary& summary) const;
  bool AddTensor(py::handle tensor, Summary& summary) const;
  bool IsWholeWrapper(py::handle tensor) const;

  std::vector<std::pair<py::object, py::object>> settings_;
  py::object tensor_type_, parameter_type_, constexpr_type_, dtype_type_, is_base_, is_whole_;
  py::object value_ = Intern("value"), name_ = Intern("name"), is_xla_ = Intern("is_xla"),
             dtype_ = Intern("dtype"), shape_ = Intern("shape"), get_device_ = Intern("get_device"),
             untyped_storage_ = Intern("untyped_storage");
};

}  // namespace torch_xla_triton::python
