#include "csrc/torch/shortcut.h"

#include "csrc/torch/exclusive.h"
#include "csrc/torch/fingerprint.h"
#include "csrc/torch/traces.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::python {
namespace {

// The fields of the named tuples there.
enum ShortcutField { kKernel, kCompiled, kWritten, kVariants };
enum VariantField { kCurrentPlans, kPlan, kInputs, kComputation, kTypeNames, kScalars };

size_t PositionAt(py::handle positions, size_t index) {
  return PyLong_AsSize_t(Item(positions, index).ptr());
}

tensors::Wrapper& StorageAt(const Summary& summary, py::handle positions, size_t index) {
  return *summary.storages[PositionAt(positions, index)].wrapper;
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
    if (is_plain) {
      py::list storages;
      for (const auto& argument : summary.storages) storages.append(argument.object);
      found = py::make_tuple(key, storages);
    }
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
    tensors::Exclusive exclusive;
    py::handle written = Item(shortcut, kWritten);
    size_t outputs = py::len(written);
    py::tuple key(outputs + 1);
    for (size_t i = 0; i < outputs; ++i) {
      PyTuple_SET_ITEM(key.ptr(), i,
                       PyBool_FromLong(tensors::IsFresh(StorageAt(summary, written, i))));
    }
    PyTuple_SET_ITEM(key.ptr(), outputs, grid.inc_ref().ptr());
    py::object variant = Find(Item(shortcut, kVariants), key);
    if (!variant ||
        !Find(Item(variant, kCurrentPlans), Item(shortcut, kKernel)).is(Item(variant, kPlan))) {
      return false;
    }

    tensors::NoteUnrepeatable();
    Call(count);
    py::handle positions = Item(variant, kInputs);
    py::list operands;
    for (size_t i = 0, inputs = py::len(positions); i < inputs; ++i) {
      const Summary::Argument& argument = summary.storages[PositionAt(positions, i)];
      bool is_base = tensors::IsLikeBase(tensors::ViewOf(*argument.wrapper));
      operands.append(is_base ? Share(argument.object)
                              : Wrap(tensors::CurrentBase(*argument.wrapper)));
    }
    if (py::handle scalars = Item(variant, kScalars); !scalars.is_none())
      operands.append(Call(scalars));
    std::vector<Tensor> results =
        graph.Add(Item(variant, kComputation), Item(variant, kTypeNames), operands);
    for (size_t i = 0; i < outputs; ++i) {
      tensors::ReplaceBase(StorageAt(summary, written, i), results.at(i), /*in_place=*/true);
      for (const auto& argument : summary.tensors) {
        if (argument.storage == PositionAt(written, i))
          tensors::DropOldValues(Unpack(argument.object));
      }
    }
    return true;
  }

  Fingerprint fingerprint;
  LazyGraph graph;
  py::tuple checked_attributes;
  py::object table, dynamo_hook, outside_dynamo, needs_checks, this_thread, call_grid, count;
  py::object trial = Intern("trial");
};

}  // namespace

py::object MakeShortcut(py::kwargs given) {
  Repeat repeat{Fingerprint(given),          given["graph"].cast<const LazyGraph&>(),
                given["checked_attributes"], given["table"],
                given["dynamo_hook"],        given["outside_dynamo"],
                given["needs_checks"],       given["this_thread"],
                given["call_grid"],          given["count"]};
  return VariadicBuiltin("repeat", repeat);
}

}  // namespace torch_xla_triton::python
