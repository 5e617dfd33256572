// torch_xla_triton._tensors, the part of the extension that links libtorch. _tensors.pyi describes
// it.
#include <c10/util/hash.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/version.h>

#include <set>

#include "csrc/torch/addresses.h"
#include "csrc/torch/answers.h"
#include "csrc/torch/argument_checks.h"
#include "csrc/torch/autocast_kernels.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/execution_bindings.h"
#include "csrc/torch/executor.h"
#include "csrc/torch/graph_hash.h"
#include "csrc/torch/kernels.h"
#include "csrc/torch/known_values.h"
#include "csrc/torch/layouts.h"
#include "csrc/torch/lazy_graph.h"
#include "csrc/torch/live_objects.h"
#include "csrc/torch/modes.h"
#include "csrc/torch/optimizer_bindings.h"
#include "csrc/torch/padding_bindings.h"
#include "csrc/torch/rebuilt_views.h"
#include "csrc/torch/repeats.h"
#include "csrc/torch/shortcut.h"
#include "csrc/torch/signature.h"
#include "csrc/torch/small_blocks.h"
#include "csrc/torch/state_walk.h"
#include "csrc/torch/value_labels.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::python {
namespace {

using namespace tensors;

PyCFunction torchs_data_ptr;

PyObject* DataPtr(PyObject* self, PyObject* unused) {
  const Wrapper* wrapper = Followed(THPVariable_Unpack(self));
  if (!wrapper) return torchs_data_ptr(self, unused);
  Exclusive exclusive;
  if (!wrapper->numel()) return PyLong_FromLong(0);
  return PyLong_FromUnsignedLongLong(StartOf(*wrapper) +
                                     wrapper->storage_offset() * wrapper->itemsize());
}

// The method object stays the same, since Dynamo and tensor subclasses know it by its identity.
void ReplaceDataPtr(py::handle method) {
  if (!Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type))
    throw py::type_error("expected torch's own data_ptr");
  PyMethodDef& definition = *reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  if (definition.ml_flags != METH_NOARGS)
    throw py::type_error("expected a data_ptr without arguments");
  torchs_data_ptr = std::exchange(definition.ml_meth, DataPtr);
}

newfunc torchs_new_generator;

PyObject* NewGenerator(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyObject* device = kwargs ? PyDict_GetItemString(kwargs, "device") : nullptr;
  if (PyTuple_GET_SIZE(args) == 1) device = PyTuple_GET_ITEM(args, 0);
  bool is_xla = device && (THPDevice_Check(device) || PyUnicode_Check(device)) &&
                py::str(device).attr("startswith")("xla").cast<bool>();
  return is_xla ? torchs_new_generator(type, py::make_tuple("cpu").ptr(), nullptr)
                : torchs_new_generator(type, args, kwargs);
}

// The class stays the same, since PyTorch's C++ checks for it.
void GiveCpuGenerators() {
  torchs_new_generator =
      std::exchange(reinterpret_cast<PyTypeObject*>(THPGeneratorClass)->tp_new, NewGenerator);
}

py::list Apply(const LazyGraph& graph, py::handle computation, py::handle type_names,
               py::handle inputs) {
  std::vector<Tensor> values =
      graph.Add(computation, type_names, Own(PySequence_List(inputs.ptr())));
  bool stay_bare = c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Functionalize);
  py::list results;
  for (const Tensor& value : values)
    results.append(
        Wrap(stay_bare ? value : at::functionalization::impl::to_functional_tensor(value)));
  return results;
}

void Update(const LazyGraph& graph, py::handle computation, py::handle type_names,
            py::handle inputs, py::list targets) {
  std::vector<Tensor> values =
      graph.Add(computation, type_names, Own(PySequence_List(inputs.ptr())));
  if (targets.size() != values.size()) throw py::value_error("wrong number of targets");
  auto value = values.begin();
  for (py::handle target : targets) {
    Wrapper& wrapper = UnpackWrapper(target);
    Write(wrapper, *value++, /*in_place=*/true);
    DropOldValues(Unpack(target));
    if (!wrapper.is_inference()) wrapper.bump_version();
  }
}

void WriteAll(py::handle targets, py::handle values, bool in_place) {
  py::list olds = Share(targets), news = Share(values);
  if (olds.size() != news.size()) throw py::value_error("wrong number of values");
  for (size_t i = 0; i < olds.size(); ++i) {
    py::object target = olds[i], value = news[i];
    Write(UnpackWrapper(target), ValueOf(value), in_place);
    DropOldValues(Unpack(target));
  }
}

bool AreAloneInStorages(py::sequence values, const std::vector<size_t>& positions) {
  std::vector<const c10::StorageImpl*> storages, chosen;
  for (py::handle value : py::iter(values)) {
    const Wrapper* wrapper = THPVariable_Check(value.ptr()) ? Followed(Unpack(value)) : nullptr;
    storages.push_back(wrapper ? wrapper->storage_.unsafeGetStorageImpl() : nullptr);
  }
  for (size_t position : positions) {
    if (position < storages.size() && storages[position]) chosen.push_back(storages[position]);
  }
  std::sort(chosen.begin(), chosen.end());
  size_t distinct = std::unique(chosen.begin(), chosen.end()) - chosen.begin();
  auto is_chosen = [&](const c10::StorageImpl* storage) {
    return std::binary_search(chosen.begin(), chosen.begin() + distinct, storage);
  };
  return size_t(std::count_if(storages.begin(), storages.end(), is_chosen)) == distinct;
}

py::object ViewAt(py::handle tensor, py::handle type_of, std::vector<int64_t> sizes,
                  std::vector<int64_t> strides, int64_t offset) {
  const Wrapper& wrapper = UnpackWrapper(tensor);
  Tensor geometry = Strided(sizes, strides, Unpack(type_of).scalar_type());
  geometry.unsafeGetTensorImpl()->set_storage_offset(offset);
  return Wrap(Alias(wrapper, ByGeometry(RootOf(wrapper), MemoryGeometryOf(wrapper), geometry)));
}

void BindChecks(py::module_& module) {
  module.def("report_for", [](py::handle results) { return Wrap(ReportFor(UnpackAll(results))); });
  // It holds no reference, since a thread may outlive the interpreter.
  module.def("before_next_read", [](py::handle function) {
    before_next_read = [function](const std::vector<Tensor>& sources) {
      py::gil_scoped_acquire gil;
      py::list given;
      for (const Tensor& source : sources) {
        if (source.defined() && source.is_xla()) given.append(Wrap(source));
      }
      function(given);
    };
  });
}

void BindStorage(py::module_& module) {
  auto asks = [&](const char* name, auto question) {
    module.attr(name) = Builtin<1>(name, [question](py::handle tensor) {
      Exclusive exclusive;
      return py::cast(question(UnpackWrapper(tensor)));
    });
  };
  module.attr("is_lazy") =
      Builtin<1>("is_lazy", [](py::handle tensor) { return py::bool_(Followed(Unpack(tensor))); });
  asks("is_fresh", IsFresh);
  asks("is_like_base", [](const Wrapper& wrapper) { return IsLikeBase(ViewOf(wrapper)); });
  asks("is_in_base", [](const Wrapper& wrapper) { return IsLikeBase(RootOf(wrapper).get()); });
  asks("memory_address", py::overload_cast<const Wrapper&>(StartOf));
  asks("unknown_since", [](const Wrapper& wrapper) -> std::optional<std::string> {
    const std::string* name = UnknownSince(wrapper);
    return name ? std::optional(*name) : std::nullopt;
  });
  DefineLocked(module, "memory_of",
               [](py::handle tensor) { return Wrap(MemoryOf(UnpackWrapper(tensor))); });
  DefineLocked(module, "base_of", [](py::handle tensor) {
    const Wrapper& wrapper = UnpackWrapper(tensor);
    ViewPtr first = SharedViewOf(wrapper);
    while (first && first->parent) first = first->parent;
    return Wrap(Alias(wrapper, IsLikeBase(first.get()) ? first : nullptr));
  });
  DefineLocked(module, "memory_at",
               [](uint64_t address) { return Wrap(Addresses::MemoryAt(address)); });
  module.def("issued_addresses", Addresses::Issued);
  DefineLocked(module, "storage_address", [](uintptr_t storage) {
    return StartOf(*reinterpret_cast<c10::StorageImpl*>(storage));
  });
  DefineLocked(module, "are_alone_in_storages", AreAloneInStorages);
  DefineLocked(module, "view_at", ViewAt);
  DefineLocked(module, "value_of", [](py::handle tensor) { return Wrap(ValueOf(tensor)); });
  DefineLocked(module, "write_all", WriteAll);
  DefineLocked(module, "drop_old_values", [](py::handle tensor) { DropOldValues(Unpack(tensor)); });
  DefineLocked(module, "discard", [](py::handle tensor) { Discard(UnpackWrapper(tensor)); });
  DefineLocked(module, "settle_deferred", SettleDeferred);
  module.def("set_deferring", SetDeferring);
}

// For a use of a view that takes its storage's value and an offset.
bool IsMovingInMemory(py::handle tensor) {
  const Wrapper& wrapper = UnpackWrapper(tensor);
  const View* view = ViewOf(wrapper);
  if (IsLikeBase(view)) return false;
  const Tensor &base = StorageOf(wrapper).base_, &geometry = view->geometry;
  SliceUse slice{c10::get_hash(base.sizes(), geometry.sizes(), geometry.strides()),
                 geometry.storage_offset(), base.scalar_type(), /*is_row=*/false};
  return view->is_waiting_piece ? CanMove(slice.type)
                                : Moves(PositionsOf(StorageOf(wrapper)).get(), slice);
}

void BindPositions(py::module_& module) {
  py::enum_<PositionMode>(module, "PositionMode")
      .value("LEARNED", PositionMode::kLearned)
      .value("ONE_GRAPH", PositionMode::kOneGraph)
      .value("FIXED", PositionMode::kFixed)
      .value("MOVING", PositionMode::kMoving);
  DefineLocked(module, "set_position_mode", SetPositionMode);
  DefineLocked(module, "forget_positions", ForgetPositions);
  DefineLocked(module, "is_moving", IsMovingInMemory);
  DefineLocked(module, "is_waiting_piece", [](py::handle tensor) {
    const View* view = ViewOf(UnpackWrapper(tensor));
    return view && view->is_waiting_piece;
  });
  module.def(
      "install_moving_slices",
      [](decltype(MovingSlices::are_possible) are_possible, decltype(MovingSlices::take) take,
         decltype(MovingSlices::put) put) { moving_slices = {are_possible, take, put}; });
}

void BindModes(py::module_& module) {
  module.attr("operator_modes") =
      Builtin<0>("operator_modes", [] { return py::int_(OperatorModes()); });
  module.def("products_may_use_tf32", ProductsMayUseTf32);
  module.def("must_be_portable", MustBePortable);
  module.def("set_portable", SetPortable);
  module.def("override_tf32", OverrideTf32);
  module.def("divert_product", DivertProduct);
  module.def("divert_convolution", DivertConvolution);
  py::enum_<Determinism>(module, "Determinism")
      .value("NOTHING", Determinism::kNothing)
      .value("CONVOLUTIONS", Determinism::kConvolutions)
      .value("EVERYTHING", Determinism::kEverything);
  module.def("mark_deterministic_nodes", MarkDeterministicNodes);
  module.def("determinism_of_last_graph", DeterminismOfLastGraph);
  py::enum_<Cast>(module, "Cast")
      .value("NOTHING", Cast::kNothing)
      .value("LOWER_PRECISION", Cast::kToLowerPrecision)
      .value("FLOAT32", Cast::kToFloat32)
      .value("FLOAT32_BY_DEFAULT", Cast::kToFloat32ByDefault)
      .value("WIDEST", Cast::kToWidest);
  module.def("cast_under_autocast", CastUnderAutocast);
}

void BindLayouts(py::module_& module) {
  py::enum_<Rule>(module, "Rule")
      .value("ROW_MAJOR", Rule::kRowMajor)
      .value("POINTWISE", Rule::kPointwise)
      .value("LIKE_INPUT", Rule::kLikeInput)
      .value("INPUT_FORMAT", Rule::kInputFormat)
      .value("LIKE_INPUT_FORMAT", Rule::kLikeInputFormat)
      .value("ANY_FORMAT", Rule::kAnyFormat)
      .value("COMMON_FORMAT", Rule::kCommonFormat)
      .value("META", Rule::kMeta)
      .value("ALWAYS_META", Rule::kAlwaysMeta)
      .value("UNKNOWN", Rule::kUnknown)
      .value("ALWAYS_UNKNOWN", Rule::kAlwaysUnknown);
  module.def("follow_rule", [](const std::string& name, const std::string& key, Rule rule,
                               std::vector<size_t> inputs) {
    FollowRule(name, c10::parseDispatchKey(key), rule, std::move(inputs));
  });
  DefineLocked(module, "apply_rule",
               [](std::string name, Rule rule, py::handle inputs, py::handle results) {
                 static auto& names = *new std::set<std::string>;
                 ApplyRule(&*names.insert(std::move(name)).first, rule, UnpackAll(inputs),
                           UnpackAll(results));
               });
  DefineLocked(module, "try_to_lay_out", [](py::handle result, std::vector<int64_t> strides) {
    Wrapper& wrapper = UnpackWrapper(result);
    bool is_dense = Strided(wrapper.sizes(), strides, at::kByte).is_non_overlapping_and_dense();
    if (is_dense) LayOut(wrapper, strides);
    return is_dense;
  });
}

}  // namespace
}  // namespace torch_xla_triton::python

PYBIND11_MODULE(_tensors, module) {
  using namespace torch_xla_triton::python;
  module.attr("TORCH_VERSION") = py::make_tuple(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR);
  module.def("install_answers", InstallAnswers);
  module.def("take_overrides", TakeOverrides);
  module.def("install_view_kernels", InstallViewKernels);
  module.def("copy_gradients_of_rebuilt_views", CopyGradientsOfRebuiltViews);
  module.def("install_empty_kernels", InstallEmptyKernels);
  module.def("divert_complex", DivertComplex);
  module.def("repair_complex_copies", RepairComplexCopies);
  module.def("salt_node_hashes", SaltNodeHashes);
  module.def("allow_salted_nodes", AllowSaltedNodes);
  module.def("give_cpu_generators", GiveCpuGenerators);
  module.def("install_read_kernels", InstallReadKernels);
  py::enum_<Step>(module, "Step")
      .value("COPY", Step::kCopy)
      .value("MOVE", Step::kMove)
      .value("ARITHMETIC", Step::kArithmetic);
  module.def("follow_on_host", FollowOnHost);
  module.def("answer_from_known_values", AnswerFromKnownValues);
  DefineLocked(module, "keep_labels_across", KeepLabelsAcross);
  module.def("show_to_modes", [](const std::string& name, const std::string& key) {
    ShowToModes(name, c10::parseDispatchKey(key));
  });
  py::enum_<Promotion>(module, "Promotion")
      .value("COMMON", Promotion::kToCommon)
      .value("FLOAT", Promotion::kToFloat)
      .value("OF_INTEGERS", Promotion::kOfIntegers)
      .value("OF_TENSORS", Promotion::kOfTensors);
  module.def("promote_operands", PromoteOperands);
  module.def("add_numbers_in_float32", AddNumbersInFloat32);
  module.def("promote_concatenations", PromoteConcatenations);
  module.def("clamp_to_infinities", ClampToInfinities);
  module.def("wrap_casts_to_bytes", WrapCastsToBytes);
  module.def("take_scalars", TakeScalars, py::arg("name"), py::arg("shaped_like"));
  module.def("replace_data_ptr", ReplaceDataPtr);
  module.def("reuse_small_blocks", ReuseSmallBlocks);
  module.def("live_objects", LiveObjects);
  module.def("note_items", NoteItems);
  module.def("signature_of", SignatureOf);
  module.def("make_shortcut", MakeShortcut);
  // A step may end as a node is added, and pybind11 would raise its error as a `RuntimeError`.
  py::register_local_exception_translator([](std::exception_ptr failure) {
    try {
      std::rethrow_exception(failure);
    } catch (const c10::OutOfMemoryError&) {
      torch::translate_exception_to_python(failure);
    }
  });
  py::class_<LazyGraph>(module, "LazyGraph")
      .def(py::init<py::kwargs>())
      .def("apply", Apply, py::call_guard<Exclusive>())
      .def("update", Update, py::call_guard<Exclusive>());
  BindStorage(module);
  BindPositions(module);
  BindLayouts(module);
  BindModes(module);
  BindExecution(module);
  BindChecks(module);
  BindPadding(module);
  BindArgumentChecks(module);
  BindRepeats(module);
  BindOptimizerLoops(module);
}
