#include "csrc/python/fingerprint.h"

#include <pybind11/stl.h>

namespace torch_xla_triton::python {
namespace {

template <typename Word>
bool AddWord(Word word, Summary& summary) {
  summary.key.append(reinterpret_cast<const char*>(&word), sizeof(word));
  return true;
}

bool AddInteger(py::handle integer, Summary& summary) {
  int overflow = 0;
  if (!PyLong_CheckExact(integer.ptr())) return false;
  AddWord(PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow), summary);
  return !overflow;
}

bool AddText(py::handle text, Summary& summary) {
  if (!PyUnicode_CheckExact(text.ptr()) || !PyUnicode_IS_ASCII(text.ptr())) return false;
  Py_ssize_t size = PyUnicode_GET_LENGTH(text.ptr());
  AddWord(size, summary);
  summary.key.append(static_cast<const char*>(PyUnicode_DATA(text.ptr())), size);
  return true;
}

}  // namespace

Fingerprint::Fingerprint(py::kwargs given)
    : settings_(given["settings"].cast<decltype(settings_)>()),
      tensor_type_(given["tensor_type"]),
      parameter_type_(given["parameter_type"]),
      constexpr_type_(given["constexpr_type"]),
      dtype_type_(given["dtype_type"]),
      is_base_(given["is_base"]),
      is_whole_(given["is_whole"]) {}

bool Fingerprint::Summarize(py::handle function, Arguments arguments, Summary& summary) const {
  size_t count = arguments.positional + arguments.named();
  summary.key.reserve(512);
  summary.tensors.reserve(count);
  summary.storages.reserve(count);
  AddWord(arguments.positional, summary);
  AddWord(arguments.named(), summary);
  for (size_t i = 0; i < count; ++i) {
    if (!AddValue(arguments.values[i], summary)) return false;
  }
  for (size_t i = 0; i < arguments.named(); ++i) {
    if (!AddText(arguments.name(i), summary)) return false;
  }
  for (const auto& [owner, name] : settings_) {
    py::object setting = py::getattr(owner.is_none() ? function : owner.ptr(), name);
    if (!AddValue(setting, summary)) return false;
  }
  return !summary.tensors.empty();
}

// Types, dtypes, None and the booleans live as long as the process, so their addresses name them.
bool Fingerprint::AddValue(py::handle value, Summary& summary) const {
  py::handle type = py::type::handle_of(value);
  if (type.is(tensor_type_) || type.is(parameter_type_)) return AddTensor(value, summary);
  if (value.is_none() || PyBool_Check(value.ptr())) return AddWord(value.ptr(), summary);
  AddWord(type.ptr(), summary);
  // As bits: floats that compare equal may still differ, and NaN equals nothing.
  if (PyFloat_CheckExact(value.ptr())) return AddWord(PyFloat_AS_DOUBLE(value.ptr()), summary);
  if (type.is(constexpr_type_)) return AddValue(py::getattr(value, value_), summary);
  if (type.is(dtype_type_)) return AddText(py::getattr(value, name_), summary);
  return AddInteger(value, summary) || AddText(value, summary);
}

bool Fingerprint::AddTensor(py::handle tensor, Summary& summary) const {
  if (!IsTrue(py::getattr(tensor, is_xla_)) || !IsWholeWrapper(tensor)) return false;
  py::object storage = CallMethod(tensor, untyped_storage_);
  for (size_t i = 0; i < summary.storages.size(); ++i) {
    if (!summary.storages[i].is(storage)) continue;
    AddWord(i, summary);
    return summary.tensors[i].is(tensor);
  }
  summary.tensors.push_back(Share(tensor));
  summary.storages.push_back(std::move(storage));
  py::tuple shape = py::getattr(tensor, shape_);
  AddWord(py::getattr(tensor, dtype_).ptr(), summary);
  AddWord(shape.size(), summary);
  for (py::handle size : shape) {
    if (!AddInteger(size, summary)) return false;
  }
  return AddInteger(CallMethod(tensor, get_device_), summary);
}

bool Fingerprint::IsWholeWrapper(py::handle tensor) const {
  try {
    if (IsTrue(Call(is_base_, tensor))) return true;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return false;  // It is no wrapper. Asking that first would cost every launch a call.
  }
  return IsTrue(Call(is_whole_, tensor));
}

}  // namespace torch_xla_triton::python
