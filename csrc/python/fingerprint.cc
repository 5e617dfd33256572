// Sums up a launch's arguments, so that launch/shortcut.py can tell a launch that it has seen.
#include <cstring>
#include <vector>

#include "csrc/python/calls.h"
#include "csrc/python/tracing.h"

namespace torch_xla_triton::python {
namespace {

using Objects = std::vector<py::object>;

bool Contains(const py::tuple& types, py::handle type) {
  for (py::handle item : types) {
    if (item.is(type)) return true;
  }
  return false;
}

py::tuple AsTuple(Objects& objects) {
  py::tuple tuple(objects.size());
  for (size_t i = 0; i < objects.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, objects[i].release().ptr());
  }
  return tuple;
}

// Floats that compare equal may still differ, and NaN equals nothing.
py::int_ BitsOf(py::handle number) {
  double value = PyFloat_AS_DOUBLE(number.ptr());
  int64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

struct Summary {
  explicit Summary(size_t arguments) {
    key.reserve(1 + 4 * arguments);
    tensors.reserve(arguments);
    storages.reserve(arguments);
  }

  template <typename... Parts>
  void Add(Parts... parts) {
    (key.push_back(Share(parts)), ...);
  }

  Objects key, tensors, storages;
};

struct Fingerprint {
  py::object operator()(py::handle function, py::handle positional, py::handle named) const {
    py::tuple args = Share(positional);
    py::dict kwargs = Share(named);
    Summary summary(args.size() + kwargs.size());
    for (py::handle argument : args) {
      if (!AddArgument(argument, summary)) return py::none();
    }
    for (auto [name, argument] : kwargs) {
      summary.Add(name);
      if (!AddArgument(argument, summary)) return py::none();
    }
    if (summary.tensors.empty()) return py::none();
    summary.Add(Call(compile_state, function));
    return py::make_tuple(AsTuple(summary.key), AsTuple(summary.tensors));
  }

  bool AddArgument(py::handle argument, Summary& summary) const {
    if (!py::type::handle_of(argument).is(constexpr_type)) return AddValue(argument, summary);
    summary.Add(constexpr_type);
    return AddValue(py::getattr(argument, value), summary);
  }

  bool AddValue(py::handle argument, Summary& summary) const {
    py::handle type = py::type::handle_of(argument);
    if (Contains(tensor_types, type)) return AddTensor(argument, summary);
    if (PyFloat_CheckExact(argument.ptr())) {
      summary.Add(type, BitsOf(argument));
    } else if (Contains(exact_types, type)) {
      summary.Add(type, argument);
    } else {
      return false;
    }
    return true;
  }

  bool AddTensor(py::handle tensor, Summary& summary) const {
    if (!IsTrue(py::getattr(tensor, is_xla)) || !IsWholeWrapper(tensor)) return false;
    py::object storage = CallMethod(tensor, untyped_storage);
    for (size_t i = 0; i < summary.storages.size(); ++i) {
      if (!summary.storages[i].is(storage)) continue;
      summary.Add(py::int_(i));
      return summary.tensors[i].is(tensor);
    }
    summary.Add(py::getattr(tensor, dtype), py::getattr(tensor, shape),
                CallMethod(tensor, get_device));
    summary.tensors.push_back(Share(tensor));
    summary.storages.push_back(std::move(storage));
    return true;
  }

  bool IsWholeWrapper(py::handle tensor) const {
    try {
      if (IsTrue(Call(is_base, tensor))) return true;
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      return false;  // It is no wrapper. Asking that first would cost every launch a call.
    }
    return IsTrue(Call(is_whole, tensor));
  }

  py::object compile_state;
  py::tuple tensor_types, exact_types;
  py::object constexpr_type, is_base, is_whole;
  py::object value = Intern("value"), is_xla = Intern("is_xla"), dtype = Intern("dtype"),
             shape = Intern("shape"), get_device = Intern("get_device"),
             untyped_storage = Intern("untyped_storage");
};

py::object MakeFingerprint(py::kwargs given) {
  return Builtin<3>("fingerprint",
                    Fingerprint{given["compile_state"], given["tensor_types"], given["exact_types"],
                                given["constexpr_type"], given["is_base"], given["is_whole"]});
}

}  // namespace

void BindFingerprint(py::module_& module) { module.def("make_fingerprint", MakeFingerprint); }

}  // namespace torch_xla_triton::python
