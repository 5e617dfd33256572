// Finds a launch in the tables that launch/shortcut.py fills, and repeats it.
#include <pybind11/stl.h>

#include "csrc/python/fingerprint.h"
#include "csrc/python/tracing.h"

namespace torch_xla_triton::python {
namespace {

// The fields of the named tuples there.
enum ShortcutField { kKernel, kCompiled, kWritten, kVariants };
enum VariantField { kCurrentPlans, kPlan, kInputs, kApply };

py::handle Item(py::handle tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple.ptr(), index);
  if (!item) throw py::error_already_set();
  return item;
}

py::handle TensorAt(const Summary& summary, py::handle positions, size_t index) {
  return summary.tensors.at(PyLong_AsSize_t(Item(positions, index).ptr()));
}

// A size such as 4.0 would find the entry of 4, though Triton refuses it.
bool IsTupleOfInts(py::handle grid) {
  if (!PyTuple_CheckExact(grid.ptr())) return false;
  for (py::handle size : py::reinterpret_borrow<py::tuple>(grid)) {
    if (!PyLong_CheckExact(size.ptr())) return false;
  }
  return true;
}

struct Repeat {
  py::object operator()(Arguments given) const {
    Arguments arguments = given.After(3);
    py::handle otherwise = given.values[0], function = given.values[1], grid = given.values[2];
    // Dynamo would compile the steps that are written in Python.
    if (!Call(dynamo_hook).is_none()) return given.PassTo(outside_dynamo);

    Summary summary;
    bool is_plain = fingerprint.Summarize(function, arguments, summary);
    py::bytes key(summary.key);
    py::object shortcuts = py::getattr(function, table, py::none()), shortcut, sizes = Share(grid);
    if (is_plain && !shortcuts.is_none()) shortcut = Find(shortcuts, key);
    if (shortcut && py::getattr(this_thread, trial).is_none() && !NeedsTritonsChecks(function)) {
      // `otherwise` then gets the sizes, so that a callable grid is called only once.
      if (PyCallable_Check(grid.ptr())) sizes = given.After(1).PassTo(call_grid);
      if (IsTupleOfInts(sizes) && Launch(shortcut, sizes, summary)) {
        return Share(Item(shortcut, kCompiled));
      }
    }

    py::object found = py::none();
    if (is_plain) found = py::make_tuple(key, summary.tensors);
    std::vector values(given.values, given.values + given.positional + given.named());
    values[0] = function.ptr();
    values[1] = sizes.ptr();
    values[2] = found.ptr();
    return Arguments{values.data(), given.positional, given.names}.PassTo(otherwise);
  }

  bool NeedsTritonsChecks(py::handle function) const {
    for (py::handle name : checked_attributes) {
      if (py::bool_(py::getattr(function, name))) return IsTrue(Call(needs_checks, function));
    }
    return false;
  }

  bool Launch(py::handle shortcut, py::handle grid, const Summary& summary) const {
    py::handle written = Item(shortcut, kWritten);
    size_t outputs = py::len(written);
    py::tuple key(outputs + 1);
    for (size_t i = 0; i < outputs; ++i) {
      PyTuple_SET_ITEM(key.ptr(), i, Call(is_fresh, TensorAt(summary, written, i)).release().ptr());
    }
    PyTuple_SET_ITEM(key.ptr(), outputs, grid.inc_ref().ptr());
    py::object variant = Find(Item(shortcut, kVariants), key);
    if (!variant ||
        !Find(Item(variant, kCurrentPlans), Item(shortcut, kKernel)).is(Item(variant, kPlan))) {
      return false;
    }

    Call(count);
    py::handle positions = Item(variant, kInputs);
    py::list inputs(py::len(positions));
    for (size_t i = 0; i < inputs.size(); ++i) {
      PyList_SET_ITEM(inputs.ptr(), i, TensorAt(summary, positions, i).inc_ref().ptr());
    }
    py::list results = Call(Item(variant, kApply), inputs);
    for (size_t i = 0; i < outputs; ++i) {
      py::handle tensor = TensorAt(summary, written, i);
      Call(IsTrue(Item(key, i)) ? overwrite : update, tensor, results[i]);
      if (!py::getattr(tensor, viewed).is_none()) Call(drop_old_value, tensor);
    }
    return true;
  }

  Fingerprint fingerprint;
  py::tuple checked_attributes;
  py::object table, dynamo_hook, outside_dynamo, needs_checks, this_thread, call_grid, is_fresh,
      count, overwrite, update, drop_old_value;
  py::object trial = Intern("trial"), viewed = Intern("_base");
};

py::object MakeShortcut(py::kwargs given) {
  Repeat repeat{Fingerprint(given),     given["checked_attributes"], given["table"],
                given["dynamo_hook"],   given["outside_dynamo"],     given["needs_checks"],
                given["this_thread"],   given["call_grid"],          given["is_fresh"],
                given["count"],         given["overwrite"],          given["update"],
                given["drop_old_value"]};
  return VariadicBuiltin("repeat", repeat);
}

}  // namespace

void BindShortcut(py::module_& module) { module.def("make_shortcut", MakeShortcut); }

}  // namespace torch_xla_triton::python
