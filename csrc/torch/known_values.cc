#include "csrc/torch/known_values.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/equal.h>

#include <atomic>
#include <numeric>

#include "csrc/torch/kernels.h"
#include "csrc/torch/traces.h"
#include "csrc/torch/value_labels.h"

namespace torch_xla_triton::tensors {
namespace {

// With more elements than this, in one tensor or over a formula's steps, a graph is quicker.
constexpr int64_t kMaxElements = 1 << 17, kMaxWork = 1 << 20;
// What a step counts for at least, which also bounds a formula's length.
constexpr int64_t kMinWork = kMaxWork / 64;
// For the host's copies of all uploads together.
constexpr int64_t kMaxKeptBytes = 256 << 20;

std::atomic<int64_t> kept_bytes;
// Never destroyed, since it holds a Python function.
std::function<bool()>& is_answer_allowed = *new std::function<bool()>([] { return false; });

bool IsExact(at::ScalarType type) { return at::isIntegralType(type, /*includeBool=*/true); }

// Of floats, only single numbers are worth keeping, such as a loss's first gradient.
bool IsWorthKnowing(const Tensor& tensor) {
  at::ScalarType type = tensor.scalar_type();
  if (!IsExact(type) && !at::isFloatingType(type)) return false;
  c10::SymInt count = tensor.sym_numel();
  return !count.is_symbolic() && count.expect_int() <= (IsExact(type) ? kMaxElements : 1);
}

}  // namespace

// One call of an operator, with the formulas of its XLA tensors in their place.
struct Formula {
  struct Operand {
    size_t argument;
    std::shared_ptr<const Formula> formula;
  };

  explicit Formula(const c10::OperatorHandle& op) : op(op) {}
  Formula(const Formula&) = delete;
  ~Formula() { kept_bytes -= own_bytes; }

  Tensor Run() const {
    if (upload.defined()) return upload;
    torch::jit::Stack stack = arguments;
    for (c10::IValue& argument : stack) {
      if (argument.isTensorList()) argument = c10::List<Tensor>();
    }
    for (const auto& [argument, formula] : operands) {
      if (stack[argument].isTensorList()) {
        stack[argument].toTensorList().push_back(formula->Run());
      } else {
        stack[argument] = formula->Run();
      }
    }
    if (blank) stack[*blank] = Tensor(at::detail::empty_cpu(sizes, type));
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack[0].toTensor().contiguous();
  }

  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Operand> operands;
  // The argument that the operator overwrites, if any.
  std::optional<size_t> blank;
  // In place of all those, if the value came from the host.
  Tensor upload;
  // Of the result.
  at::DimVector sizes;
  at::ScalarType type = at::ScalarType::Undefined;
  int64_t work = 0, own_bytes = 0;
};

namespace {

bool IsPlainOnHost(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has_any(c10::python_ks) && !tensor._is_zerotensor() &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// The program may change its CPU tensor afterwards.
Tensor Snapshot(const Tensor& tensor, at::ScalarType type) {
  Bare bare;
  return Tensor(at::detail::empty_cpu(tensor.sizes(), type)).copy_(tensor);
}

bool AddOperand(Formula& formula, size_t argument, const Tensor& value, Step step) {
  std::shared_ptr<const Formula> known = value.defined() ? FormulaOf(value) : nullptr;
  if (!known || known->type != value.scalar_type() || !value.sizes().equals(known->sizes))
    return false;
  if (step == Step::kArithmetic && !IsExact(known->type)) return false;
  formula.work += known->work;
  formula.operands.push_back({argument, std::move(known)});
  return true;
}

// False if the host does not know it, or might not get from it what the device would.
bool AddArgument(Formula& formula, const c10::IValue& given, Step step) {
  size_t index = formula.arguments.size();
  c10::IValue& kept = formula.arguments.emplace_back();
  const c10::AliasInfo* alias = formula.op.schema().arguments()[index].alias_info();
  if (alias && alias->isWrite()) {
    formula.blank = index;
  } else if (given.isTensorList()) {
    kept = c10::List<Tensor>();
    for (const c10::IValue& item : given.toListRef()) {
      if (!AddOperand(formula, index, item.toTensor(), step)) return false;
    }
  } else if (given.isTensor()) {
    const Tensor& tensor = given.toTensor();
    if (!tensor.defined() || !IsPlainOnHost(tensor))
      return AddOperand(formula, index, tensor, step);
    if (tensor.dim() || !IsExact(tensor.scalar_type())) return false;
    // A Python number promotes differently from a copy of it, and nothing can change it.
    bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    kept = is_number ? tensor : Snapshot(tensor, tensor.scalar_type());
  } else {
    if (step == Step::kArithmetic && (given.isDouble() || given.isComplexDouble())) return false;
    kept = given.isDevice() ? c10::IValue(c10::Device(at::kCPU)) : given;
  }
  return true;
}

void Follow(const OperatorCall& call, Step step) {
  // Most calls end here, so it comes before any allocation.
  const c10::IValue& first = call[0];
  bool is_upload = step == Step::kCopy && IsPlainOnHost(first.toTensor());
  if (first.isTensor() && !is_upload && !IsWorthKnowing(first.toTensor())) return call.PassOn();

  auto formula = std::make_shared<Formula>(call.op);
  Tensor source = is_upload ? first.toTensor() : Tensor();
  for (size_t i = 0; i < call.size() && !is_upload; ++i) {
    if (!AddArgument(*formula, call[i], step)) return call.PassOn();
  }
  call.PassOn();

  const Wrapper* wrapper = Followed(call[0].toTensor());
  const Tensor& result = wrapper ? wrapper->value_ : call[0].toTensor();
  if (!result.is_xla() || !IsWorthKnowing(result)) return;
  formula->sizes = result.sizes();
  formula->type = result.scalar_type();
  for (const Formula::Operand& operand : formula->operands) {
    at::ScalarType type = operand.formula->type;
    // A cast of a float may round or overflow differently on the device.
    if (type != formula->type && !(IsExact(type) && IsExact(formula->type))) return;
  }
  if (step == Step::kArithmetic && !IsExact(formula->type)) return;
  formula->work += std::max(result.numel(), kMinWork);
  if (formula->work > kMaxWork) return;
  if (is_upload) {
    formula->own_bytes = result.nbytes();
    if ((kept_bytes += formula->own_bytes) > kMaxKeptBytes) return;
    formula->upload = Snapshot(source, formula->type);
  }
  LabelValue(result, std::move(formula));
}

}  // namespace

void FollowPart(const Tensor& source, at::IntArrayRef starts, const Tensor& part) {
  if (!IsWorthKnowing(source)) return;
  static const c10::OperatorHandle op = FindOperator("as_strided_copy");
  auto formula = std::make_shared<Formula>(op);
  if (!AddOperand(*formula, 0, source, Step::kMove)) return;
  Tensor whole = RowMajor(source.sizes(), source.scalar_type());
  int64_t offset = std::inner_product(starts.begin(), starts.end(), whole.strides().begin(), 0L);
  formula->arguments = {c10::IValue(), part.sizes(), whole.strides(), offset};
  formula->sizes = part.sizes();
  formula->type = part.scalar_type();
  formula->work += std::max(part.numel(), kMinWork);
  if (formula->work <= kMaxWork) LabelValue(part, std::move(formula));
}

Tensor KnownValue(const Tensor& value) {
  NoteUnrepeatable();
  std::shared_ptr<const Formula> formula = FormulaOf(value);
  if (!formula || !is_answer_allowed()) return {};
  Bare bare;
  try {
    Tensor known = formula->Run();
    return known.scalar_type() == value.scalar_type() && known.sizes() == value.sizes() ? known
                                                                                        : Tensor();
  } catch (const c10::Error&) {
    return {};  // The CPU lacks some kernels that XLA has, as for uint32.
  }
}

void FollowOnHost(const std::string& name, Step step) {
  Override(name, c10::DispatchKey::XLA, [step](const OperatorCall& call) { Follow(call, step); });
}

void AnswerFromKnownValues(std::function<bool()> may_answer) {
  is_answer_allowed = std::move(may_answer);
  Override("_local_scalar_dense", c10::DispatchKey::XLA, [](const OperatorCall& call) {
    Tensor known = KnownValue(call[0].toTensor());
    if (!known.defined()) return call.PassOn();
    call[0] = std::move(known);
    call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call.stack);
  });
  Override("equal", c10::DispatchKey::XLA, [](const OperatorCall& call) {
    const Tensor &first = call[0].toTensor(), &second = call[1].toTensor();
    if (!FormulaOf(first) || !FormulaOf(second)) return call.PassOn();
    Tensor left = KnownValue(first), right = KnownValue(second);
    if (!left.defined() || !right.defined()) return call.PassOn();
    Bare bare;
    call.Return(at::equal(left, right));
  });
}

}  // namespace torch_xla_triton::tensors
