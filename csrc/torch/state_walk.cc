#include "csrc/torch/state_walk.h"

#include <torch/csrc/autograd/python_variable.h>

#include "csrc/torch/exclusive.h"
#include "csrc/torch/storage_notes.h"

namespace torch_xla_triton::python {
namespace {

// A longer container is left to Python, which decides whether it is worth comparing.
constexpr size_t kMaxItems = 1024;

// Never destroyed, since the interpreter ends first.
const py::handle dict_name = Intern("__dict__").release();

bool Contains(py::handle collection, py::handle item) {
  int found = PySequence_Contains(collection.ptr(), item.ptr());
  if (found < 0) throw py::error_already_set();
  return found;
}

py::object IdOf(py::handle value) { return Own(PyLong_FromVoidPtr(value.ptr())); }

bool IsEmptyTable(PyObject* value) {
  if (PySet_CheckExact(value)) return !PySet_GET_SIZE(value);
  return (PyDict_CheckExact(value) || PyODict_CheckExact(value)) && !PyDict_GET_SIZE(value);
}

class StateWalk {
 public:
  // `state` is a `_WalkState` of watching.py.
  StateWalk(const py::tuple& state, py::handle visit)
      : facts_(state[0]),
        objects_(Item(state, 1)),
        exact_types_(Item(state, 2)),
        plain_classes_(Item(state, 3)),
        skipped_(Item(state, 4)),
        filtered_(Item(state, 5)),
        read_names_(Item(state, 6)),
        visit_in_python_(visit) {}

  // `name` is that of the attribute that holds a container, or None for an object's attributes.
  void NoteItem(py::handle key, py::handle value, py::handle name, int depth_left) {
    facts_.append(PyUnicode_CheckExact(key.ptr()) ? key : py::handle(Py_None));
    py::handle label = py::bool_(Share(name)) ? name : key;
    if (!NotePlain(value) && !NoteObject(value, label, depth_left))
      visit_in_python_(value, label, depth_left);
  }

 private:
  // Each of the next three gives false, and notes nothing, for a value that it does not know.

  bool NotePlain(py::handle value) {
    if (Contains(exact_types_, py::type::handle_of(value))) {
      facts_.append(value);
    } else if (IsEmptyTable(value.ptr())) {
      facts_.append(0);
    } else if (PyLong_CheckExact(value.ptr())) {
      // As `facts.of_plain` does, so that 1 differs from True and from 1.0.
      facts_.append(py::make_tuple(value));
    } else if (PyFloat_CheckExact(value.ptr())) {
      facts_.append(value.attr("hex")());
    } else {
      return false;
    }
    return true;
  }

  bool NoteObject(py::handle value, py::handle name, int depth_left) {
    py::object id = IdOf(value);
    if (Contains(skipped_, id)) {
      facts_.append(py::none());
      return true;
    }
    if (depth_left < 0 || Contains(filtered_, id)) return false;
    if (THPVariable_CheckExact(value.ptr())) return NoteXlaTensor(value);
    bool is_tuple = PyTuple_CheckExact(value.ptr());
    if (!is_tuple && Contains(objects_, id)) {
      facts_.append(id);
      return true;
    }

    py::handle kind = py::type::handle_of(value);
    bool is_instance = Contains(plain_classes_, kind);
    py::object items = is_instance ? py::getattr(value, dict_name) : Share(value);
    bool is_sequence = !is_instance && (is_tuple || PyList_CheckExact(value.ptr()));
    if (!is_sequence && !IsTableOfNames(items)) return false;
    size_t size = py::len(items);
    if (size > kMaxItems || (is_instance && Contains(filtered_, IdOf(items)))) return false;
    objects_[id] = value;
    facts_.append(kind);
    facts_.append(size);
    if (is_sequence) {
      py::tuple copy(items);
      for (size_t i = 0; i < copy.size(); ++i)
        NoteItem(py::int_(i), Item(copy, i), name, depth_left - 1);
    } else {
      // Each is held, since Python may run meanwhile and change the dictionary.
      for (auto [key, item] : py::reinterpret_borrow<py::dict>(items))
        NoteItem(Share(key), Share(item), is_instance ? py::handle(Py_None) : name, depth_left - 1);
    }
    return true;
  }

  // Only one that has no hooks, and no attribute that the step may read.
  bool NoteXlaTensor(py::handle object) {
    const auto& python = *reinterpret_cast<THPVariable*>(object.ptr());
    for (PyObject* hooks : {python.backward_hooks, python.post_accumulate_grad_hooks}) {
      if (hooks && hooks != Py_None && !IsEmptyTable(hooks)) return false;
    }
    for (py::handle attribute : Own(PyObject_GenericGetDict(object.ptr(), nullptr))) {
      if (Contains(read_names_, attribute)) return false;
    }
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    tensors::Exclusive exclusive(tensor.key_set());
    const tensors::Wrapper* wrapper = tensors::Followed(tensor);
    if (!wrapper) return false;
    at::DimVector words = {tensors::NotesOf(tensors::StorageOf(*wrapper)).serial,
                           int64_t(object.ptr()), int64_t(tensor.scalar_type()),
                           tensor.requires_grad()};
    for (int64_t size : tensor.sizes()) words.push_back(size);
    facts_.append(py::bytes(reinterpret_cast<char*>(words.data()), words.size_in_bytes()));
    return true;
  }

  static bool IsTableOfNames(py::handle value) {
    if (!PyDict_CheckExact(value.ptr())) return false;
    for (auto [key, item] : py::reinterpret_borrow<py::dict>(value)) {
      if (!PyUnicode_CheckExact(key.ptr())) return false;
    }
    return true;
  }

  py::list facts_;
  py::handle objects_, exact_types_, plain_classes_, skipped_, filtered_, read_names_;
  py::handle visit_in_python_;
};

}  // namespace

void NoteItems(py::tuple state, py::handle visit, py::iterable items, py::handle name,
               int depth_left) {
  StateWalk walk(state, visit);
  for (py::handle item : items) walk.NoteItem(Item(item, 0), Item(item, 1), name, depth_left);
}

}  // namespace torch_xla_triton::python
