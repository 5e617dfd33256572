// Finds a launch in the tables that launch/shortcut.py fills, and repeats it.
#include "csrc/python/calls.h"
#include "csrc/python/tracing.h"

namespace torch_xla_triton::python {
namespace {

// The fields of the named tuples there.
enum ShortcutField { kKernel, kWritten, kLaunches };
enum LaunchField { kCurrentPlans, kPlan, kInputs, kApply };

py::handle Item(py::handle tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple.ptr(), index);
  if (!item) throw py::error_already_set();
  return item;
}

py::tuple Select(py::handle tensors, py::handle positions) {
  py::tuple selected(py::len(positions));
  for (size_t i = 0; i < selected.size(); ++i) {
    selected[i] = Item(tensors, PyLong_AsSsize_t(Item(positions, i).ptr()));
  }
  return selected;
}

// Other sizes may equal an int, and still be an error.
bool IsTupleOfInts(py::handle grid) {
  if (!PyTuple_CheckExact(grid.ptr())) return false;
  for (py::handle size : py::reinterpret_borrow<py::tuple>(grid)) {
    if (!PyLong_CheckExact(size.ptr())) return false;
  }
  return true;
}

struct Repeat {
  py::object operator()(py::handle shortcuts, py::handle function, py::handle grid, py::handle args,
                        py::handle kwargs) const {
    py::object found = Call(fingerprint, function, args, kwargs);
    py::object shortcut = found.is_none() ? py::object() : Find(shortcuts, Item(found, 0));
    if (!shortcut || !Call(current_trial).is_none() ||
        IsTrue(Call(needs_tritons_checks, function))) {
      return py::make_tuple(py::none(), grid);
    }
    py::object sizes =
        PyCallable_Check(grid.ptr()) ? Call(grid, Call(bind, function, args, kwargs)) : Share(grid);
    bool launched = IsTupleOfInts(sizes) && Launch(shortcut, sizes, Item(found, 1));
    return py::make_tuple(launched ? Item(shortcut, kKernel) : Py_None, sizes);
  }

  bool Launch(py::handle shortcut, py::handle grid, py::handle tensors) const {
    py::tuple written = Select(tensors, Item(shortcut, kWritten));
    py::tuple variant(written.size() + 1);
    for (size_t i = 0; i < written.size(); ++i) variant[i] = Call(is_fresh, Item(written, i));
    variant[written.size()] = grid;
    py::object launch = Find(Item(shortcut, kLaunches), variant);
    if (!launch ||
        !Find(Item(launch, kCurrentPlans), Item(shortcut, kKernel)).is(Item(launch, kPlan))) {
      return false;
    }

    Call(count);
    py::list results = Call(Item(launch, kApply), Select(tensors, Item(launch, kInputs)));
    for (size_t i = 0; i < written.size(); ++i) {
      py::handle tensor = Item(written, i);
      Call(IsTrue(Item(variant, i)) ? overwrite : update, tensor, results[i]);
      if (!Call(viewed_tensor, tensor).is_none()) Call(drop_old_value, tensor);
    }
    return true;
  }

  py::object fingerprint, current_trial, needs_tritons_checks, bind, is_fresh, count, overwrite,
      update, viewed_tensor, drop_old_value;
};

py::object MakeRepeat(py::kwargs steps) {
  return Builtin<5>(
      "repeat", Repeat{steps["fingerprint"], steps["current_trial"], steps["needs_tritons_checks"],
                       steps["bind"], steps["is_fresh"], steps["count"], steps["overwrite"],
                       steps["update"], steps["viewed_tensor"], steps["drop_old_value"]});
}

}  // namespace

void BindShortcut(py::module_& module) { module.def("make_repeat", MakeRepeat); }

}  // namespace torch_xla_triton::python
