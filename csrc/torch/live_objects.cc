#include "csrc/torch/live_objects.h"

namespace torch_xla_triton::python {
namespace {

// No Python code runs in here, so no other thread sees the collector in between.
py::list AllObjects() {
  py::module_ gc = py::module_::import("gc");
  py::list unfrozen = gc.attr("get_objects")();
  // This is older than any freeze. `gc.get_freeze_count` would take as long as all the rest.
  py::object oldest = gc.attr("__dict__");
  for (py::handle object : unfrozen) {
    if (object.is(oldest)) return unfrozen;
  }
  // Thawing and freezing act on everything, but an object that is tracked anew is not frozen.
  py::object thaw = gc.attr("unfreeze"), list = gc.attr("get_objects"), freeze = gc.attr("freeze");
  bool was_enabled = PyGC_Disable();
  Call(thaw);
  py::list all = Call(list);
  Call(freeze);
  for (py::handle object : unfrozen) {
    if (!PyObject_GC_IsTracked(object.ptr())) continue;
    PyObject_GC_UnTrack(object.ptr());
    PyObject_GC_Track(object.ptr());
  }
  if (was_enabled) PyGC_Enable();
  return all;
}

}  // namespace

py::list LiveObjects(py::tuple types) {
  py::list found;
  for (py::handle object : AllObjects()) {
    auto is_its_type = [&](py::handle type) {
      return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
    };
    if (std::any_of(types.begin(), types.end(), is_its_type)) found.append(object);
  }
  return found;
}

}  // namespace torch_xla_triton::python
