// Calls between C++ and Python, for the steps of tracing that every launch takes. A Python frame or
// a pybind11 binding costs more than most of those steps do.
#pragma once

#include <pybind11/pybind11.h>

#include <utility>

namespace torch_xla_triton::python {

namespace py = pybind11;

// Takes the result of a C API function, which is null after an error.
inline py::object Own(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object Share(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

inline py::object Intern(const char* name) { return Own(PyUnicode_InternFromString(name)); }

inline bool IsTrue(py::handle value) { return value.ptr() == Py_True; }

// Null if `dict` lacks `key`.
inline py::object Find(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return Share(value);
}

template <typename... Arguments>
py::object Call(py::handle function, const Arguments&... arguments) {
  PyObject* pointers[] = {arguments.ptr()..., nullptr};
  return Own(PyObject_Vectorcall(function.ptr(), pointers, sizeof...(arguments), nullptr));
}

inline py::object CallMethod(py::handle object, py::handle name) {
  return Own(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

namespace internal {

// Runs the body that `owner` holds for the interpreter, which wants null in place of an exception.
template <typename Body, typename... Arguments>
PyObject* Run(PyObject* owner, Arguments... arguments) {
  try {
    const Body& body = *static_cast<Body*>(PyCapsule_GetPointer(owner, nullptr));
    return py::object(body(py::handle(arguments)...)).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <typename Body, size_t... kIndices>
auto PositionalEntry(std::index_sequence<kIndices...>) {
  return +[](PyObject* owner, PyObject* const* arguments, Py_ssize_t count) {
    if (count == sizeof...(kIndices)) return Run<Body>(owner, arguments[kIndices]...);
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments", sizeof...(kIndices));
  };
}

template <typename Body, typename Entry>
py::object MakeBuiltin(const char* name, int convention, Entry* entry, Body body) {
  static PyMethodDef definition = {
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)), convention,
      nullptr};
  py::capsule owner(new Body(std::move(body)), [](void* held) { delete static_cast<Body*>(held); });
  return Own(PyCFunction_New(&definition, owner.ptr()));
}

}  // namespace internal

// `body` as a Python function of `kCount` positional arguments.
template <size_t kCount, typename Body>
py::object Builtin(const char* name, Body body) {
  auto entry = internal::PositionalEntry<Body>(std::make_index_sequence<kCount>());
  return internal::MakeBuiltin(name, METH_FASTCALL, entry, std::move(body));
}

// `body(args, kwargs)` as a Python function of any arguments. `kwargs` may be null.
template <typename Body>
py::object VariadicBuiltin(const char* name, Body body) {
  return internal::MakeBuiltin(name, METH_VARARGS | METH_KEYWORDS,
                               internal::Run<Body, PyObject*, PyObject*>, std::move(body));
}

}  // namespace torch_xla_triton::python
