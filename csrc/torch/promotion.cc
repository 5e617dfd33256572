// Gives the operands of an elementwise operator their common dtype, before torch_xla sees them.
// dispatch/rules.py says why.
#include <ATen/ScalarOps.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/clamp.h>

#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {
namespace {

using Positions = std::vector<size_t>;

at::ScalarType CommonType(const OperatorCall& call, const Positions& operands) {
  at::native::ResultTypeState state;
  for (size_t position : operands) {
    const c10::IValue& operand = call[position];
    if (operand.isTensor()) state = at::native::update_result_type_state(operand.toTensor(), state);
    if (operand.isScalar()) state = at::native::update_result_type_state(operand.toScalar(), state);
  }
  return at::native::result_type(state);
}

c10::Device PlaceOf(const OperatorCall& call) {
  for (size_t i = 0; i < call.size(); ++i) {
    if (call[i].isTensor() && call[i].toTensor().is_xla()) return call[i].toTensor().device();
  }
  return at::kXLA;
}

// As on CUDA, a CPU tensor with no dimensions stands for a number.
bool IsNumber(const c10::IValue& operand) {
  return !operand.isTensor() || (operand.toTensor().is_cpu() && !operand.toTensor().dim());
}

// XLA would widen the result to the type of an operand that has no dimensions.
void NarrowScalars(const OperatorCall& call, const Positions& operands, at::ScalarType type) {
  for (size_t position : operands) {
    if (!call[position].isTensor()) continue;
    const Tensor& tensor = call[position].toTensor();
    if (tensor.dim() || tensor.scalar_type() == type) continue;
    // torch_xla converts a Python number in second place. `AddNumbersInFloat32` has 16-bit sums.
    bool is_converted = position && tensor.unsafeGetTensorImpl()->is_wrapped_number();
    if (tensor.is_cpu() && (is_converted || at::isReducedFloatingType(type))) continue;
    Bare bare;
    call[position] = tensor.to(type);
  }
}

void Promote(const OperatorCall& call, const Positions& operands, Promotion promotion) {
  at::ScalarType type = CommonType(call, operands);
  bool is_integer = at::isIntegralType(type, /*includeBool=*/true);
  if (promotion == Promotion::kToFloat && is_integer) type = c10::get_default_dtype_as_scalartype();
  if (promotion == Promotion::kOfIntegers && !is_integer)
    return NarrowScalars(call, operands, type);
  for (size_t position : operands) {
    c10::IValue& operand = call[position];
    if (operand.isScalar() && promotion != Promotion::kOfTensors &&
        !operand.toScalar().isSymbolic()) {
      Bare bare;
      operand = at::native::wrapped_scalar_tensor(operand.toScalar()).to(type).item();
    }
    if (!operand.isTensor() || !operand.toTensor().defined()) continue;
    const Tensor& tensor = operand.toTensor();
    bool is_number = IsNumber(operand);
    if (is_number ? promotion == Promotion::kOfIntegers : tensor.scalar_type() == type) continue;
    Bare bare;
    operand = is_number ? tensor.to(type).to(PlaceOf(call)) : tensor.to(type);
  }
}

}  // namespace

void PromoteOperands(const std::string& name, Promotion promotion, std::vector<size_t> operands) {
  Override(name, c10::DispatchKey::XLA, [promotion, operands](const OperatorCall& call) {
    Promote(call, operands, promotion);
    call.PassOn();
  });
}

void AddNumbersInFloat32(const std::string& name) {
  Override(name, c10::DispatchKey::XLA, [](const OperatorCall& call) {
    c10::Scalar alpha = call[2].toScalar();
    bool is_scaled = alpha.isSymbolic() || !alpha.equal(1);
    if (!is_scaled && !IsNumber(call[0]) && !IsNumber(call[1])) return call.PassOn();
    at::ScalarType type = CommonType(call, {0, 1});
    if (type != at::kHalf && type != at::kBFloat16) return call.PassOn();
    for (size_t position : {0, 1}) {
      Bare bare;
      if (!IsNumber(call[position])) {
        call[position] = call[position].toTensor().to(type).to(at::kFloat);
      }
    }
    call.PassOn();
    Bare bare;
    call[0] = call[0].toTensor().to(type);
  });
}

void PromoteConcatenations() {
  Override("cat", c10::DispatchKey::XLA, [](const OperatorCall& call) {
    std::vector<Tensor> tensors = call[0].toTensorVector();
    auto differs = [&](const Tensor& each) { return each.dtype() != tensors[0].dtype(); };
    if (std::none_of(tensors.begin(), tensors.end(), differs)) return call.PassOn();
    at::ScalarType type = at::native::result_type(tensors);
    for (Tensor& tensor : tensors) {
      Bare bare;
      tensor = tensor.to(type);
    }
    call[0] = tensors;
    call.PassOn();
  });
}

void ClampToInfinities(const std::string& name) {
  Override(name, c10::DispatchKey::XLA, [name](const OperatorCall& call) {
    Tensor tensor = call[0].toTensor();
    if (name != "clamp") {
      std::optional<c10::Scalar> low = call[1].toScalar(), high;
      if (name == "clamp_max") std::swap(low, high);
      Bare bare;
      return call.Return(at::clamp(tensor, low, high));
    }
    // Most 8-bit floats have no infinity.
    if (tensor.is_floating_point() && tensor.itemsize() > 1 &&
        call[1].isNone() != call[2].isNone()) {
      call[1].isNone() ? call[1] = -INFINITY : call[2] = INFINITY;
    }
    call.PassOn();
  });
}

void WrapCastsToBytes() {
  Override("_to_copy", c10::DispatchKey::XLA, [](const OperatorCall& call) {
    if (call[1].toOptional<at::ScalarType>() == at::kByte &&
        call[0].toTensor().is_floating_point()) {
      Bare bare;
      call[0] = call[0].toTensor().to(at::kLong);
    }
    call.PassOn();
  });
}

}  // namespace torch_xla_triton::tensors
