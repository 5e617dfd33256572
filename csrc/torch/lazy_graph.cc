#include "csrc/torch/lazy_graph.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "csrc/torch/boundaries.h"
#include "csrc/torch/call_patterns.h"
#include "csrc/torch/lazy_state.h"
#include "csrc/torch/method_tables.h"
#include "csrc/torch/xla_classes.h"

namespace torch_xla_triton::python {
namespace {

// torch_xla's binding makes a shallow copy of each result of a node, and a Python object of the
// copy. That doubles the cost of a result. So we replace the method that copies: it takes the
// original for us, and hands the binding one constant tensor.
class ResultCatcher {
 public:
  // `value` is any of torch_xla's values.
  explicit ResultCatcher(const Tensor& value) : stand_in_(tensors::RowMajor({}, at::kByte)) {
    TORCH_CHECK(tensors::LazyTensorOf(value), "A node takes only XLA tensors.");
    stand_in_object_ = Wrap(stand_in_);
    using Method = Copy (c10::TensorImpl::*)(c10::VariableVersion&&, bool) const;
    void** slot = tensors::MethodTable(*value.unsafeGetTensorImpl()) +
                  tensors::SlotOf<Method>(&c10::TensorImpl::shallow_copy_and_detach);
    torch_xlas_copy = reinterpret_cast<decltype(torch_xlas_copy)>(*slot);
    instance = this;
    tensors::Overwrite(slot, reinterpret_cast<void*>(CatchOrCopy));
  }

  template <typename Binding>
  std::vector<Tensor> ResultsOf(Binding call_binding) const {
    std::vector<Tensor> results;
    auto stop = c10::make_scope_exit([outer = std::exchange(caught, &results)] { caught = outer; });
    size_t count = py::len(call_binding());
    TORCH_INTERNAL_ASSERT(results.size() == count);
    return results;
  }

 private:
  using Copy = c10::intrusive_ptr<c10::TensorImpl>;

  static Copy CatchOrCopy(c10::TensorImpl* value, c10::VariableVersion&& version, bool may_change) {
    if (!caught) return torch_xlas_copy(value, std::move(version), may_change);
    caught->emplace_back(Copy::reclaim_copy(value));
    return Copy::reclaim_copy(instance->stand_in_.unsafeGetTensorImpl());
  }

  static inline Copy (*torch_xlas_copy)(c10::TensorImpl*, c10::VariableVersion&&, bool);
  static inline const ResultCatcher* instance;
  static inline thread_local std::vector<Tensor>* caught = nullptr;
  Tensor stand_in_;
  py::object stand_in_object_;
};

}  // namespace

const Tensor& Unpack(py::handle object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

std::vector<Tensor> UnpackAll(py::handle objects) {
  std::vector<Tensor> tensors;
  for (py::handle object : objects) tensors.push_back(Unpack(object));
  return tensors;
}

tensors::Wrapper& UnpackWrapper(py::handle object) {
  tensors::Wrapper* wrapper = tensors::Followed(Unpack(object));
  if (!wrapper) throw py::type_error("expected an XLA tensor of a fixed size");
  return *wrapper;
}

const Tensor& ValueOf(py::handle object) {
  const Tensor& tensor = Unpack(object);
  if (!tensor.key_set().has(c10::DispatchKey::Functionalize)) return tensor;
  auto& wrapper = *static_cast<tensors::Wrapper*>(tensor.unsafeGetTensorImpl());
  wrapper.sync_();
  return wrapper.value();
}

py::object Wrap(const Tensor& tensor) { return Own(THPVariable_Wrap(tensor)); }

LazyGraph::LazyGraph(const py::kwargs& given)
    : operation_(given["operation"]),
      element_type_(given["element_type"]),
      convert_(given["convert"]),
      in_eager_mode_(given["in_eager_mode"]),
      add_node_(given["add_node"]),
      add_and_run_node_(given["add_and_run_node"]) {}

py::object LazyGraph::TypeNameOf(py::handle operand) const {
  // By XLA's number for the type. Never destroyed, since it holds objects of Python's.
  static auto& names = *new std::array<py::object, 64>;
  const tensors::XlaValue* value = tensors::WholeValue(ValueOf(operand));
  std::optional<size_t> type = value ? tensors::XlaTypeOf(*value) : std::nullopt;
  if (!type || *type >= names.size()) return Call(element_type_, operand);
  if (!names[*type]) names[*type] = Call(element_type_, operand);
  return names[*type];
}

std::vector<Tensor> LazyGraph::Add(py::handle computation, py::handle type_names,
                                   py::list operands) const {
  if (operands.size() != py::len(type_names)) throw py::value_error("wrong number of operands");
  tensors::BeforeOperator();
  std::vector<Tensor> values;
  values.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    py::handle name = Item(type_names, i);
    if (py::handle operand = PyList_GET_ITEM(operands.ptr(), i); !TypeNameOf(operand).equal(name))
      operands[i] = Call(convert_, operand, name);
    values.push_back(ValueOf(PyList_GET_ITEM(operands.ptr(), i)));
  }
  if (auto results = tensors::RepeatCall(operation_, computation, values))
    return *std::move(results);

  tensors::States without_node;
  for (const Tensor& value : values) {
    auto state = tensors::LazyStateOf(value);
    if (state && !state->ir_value) without_node.push_back(std::move(state));
  }
  // Never destroyed, since the method stays replaced.
  static const auto& catcher = *new ResultCatcher(ValueOf(operands[0]));
  c10::impl::ExcludeDispatchKeyGuard bare_results(c10::DispatchKey::Functionalize);
  auto add_node = [&] {
    tensors::KeepingSizes same_sizes(without_node);
    return Call(add_node_, operation_, operands, computation);
  };
  if (IsTrue(Call(in_eager_mode_)))
    return UnpackAll(Call(add_and_run_node_, operation_, operands, computation));
  std::vector<Tensor> results = catcher.ResultsOf(add_node);
  tensors::NoteCall(operation_, computation, results);
  return results;
}

}  // namespace torch_xla_triton::python
