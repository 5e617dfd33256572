// Complex numbers, which torch_xla often gets wrong. dispatch/complex_numbers.py says how.
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real_copy.h>

#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {
namespace {

struct Arguments {
  bool is_complex = false;
  bool is_wide = false;
  c10::Device place = at::kCPU;

  void Add(at::ScalarType type) {
    is_complex |= at::isComplexType(type);
    is_wide |= type == at::kDouble || type == at::kComplexDouble;
  }

  void Add(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().is_xla()) {
      place = value.toTensor().device();
      Add(value.toTensor().scalar_type());
    } else if (value.isTensor()) {
      // It stands for a number, whose precision does not count.
      is_complex |= value.toTensor().defined() && value.toTensor().is_complex();
    } else if (value.isDevice()) {
      place = value.toDevice();
    } else if (value.isList() && !value.isIntList()) {
      for (const c10::IValue& item : value.toListRef()) Add(item);
    } else {
      is_complex |= value.isComplexDouble();
    }
  }
};

bool IsWideComplex(const Tensor& tensor) {
  return tensor.defined() && tensor.is_xla() && tensor.scalar_type() == at::kComplexDouble;
}

Tensor ReadAsPairs(const Tensor& tensor) {
  Bare bare;
  return at::view_as_complex(at::view_as_real_copy(tensor).cpu());
}

void CopyToHost(const OperatorCall& call, size_t source, size_t destination) {
  Tensor from = call[source].toTensor(), to = call[destination].toTensor();
  to.is_cpu() && IsWideComplex(from) ? call.Return(to.copy_(ReadAsPairs(from))) : call.PassOn();
}

}  // namespace

void RepairComplexCopies() {
  constexpr auto kKey = c10::DispatchKey::XLA;
  Override("copy_", kKey, [](const OperatorCall& call) { CopyToHost(call, 1, 0); });
  Override("_copy_from", kKey, [](const OperatorCall& call) { CopyToHost(call, 0, 1); });
  Override("_local_scalar_dense", kKey, [](const OperatorCall& call) {
    const Tensor& tensor = call[0].toTensor();
    IsWideComplex(tensor) ? call.Return(ReadAsPairs(tensor).item()) : call.PassOn();
  });
  Override("_to_cpu", kKey, [](const OperatorCall& call) {
    std::vector<Tensor> tensors = call[0].toTensorVector();
    for (Tensor& tensor : tensors) {
      if (IsWideComplex(tensor)) tensor = ReadAsPairs(tensor);
    }
    call[0] = tensors;
    call.PassOn();
  });
  Override("_to_copy", kKey, [](const OperatorCall& call) {
    Tensor tensor = call[0].toTensor();
    if (!tensor.is_complex() || !tensor.is_xla()) return call.PassOn();
    if (call[1].toOptional<at::ScalarType>() == at::kBool) {
      Bare bare;
      call[0] = tensor.ne(0);
    } else if (IsWideComplex(tensor) && call[3].isDevice() && call[3].toDevice().is_cpu()) {
      call[0] = ReadAsPairs(tensor);
      return call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call.stack);
    }
    call.PassOn();
  });
}

void LeaveComplexToCpu(const std::string& name, bool only_if_wide) {
  std::optional<int> dtype = FindOperator(name).schema().argumentIndexWithName("dtype");
  Override(name, c10::DispatchKey::XLA, [only_if_wide, dtype](const OperatorCall& call) {
    Arguments arguments;
    for (size_t i = 0; i < call.size(); ++i) arguments.Add(call[i]);
    if (dtype && call[*dtype].isInt()) arguments.Add(call[*dtype].toScalarType());
    if (!arguments.is_complex || (only_if_wide && !arguments.is_wide)) return call.PassOn();
    at::native::cpu_fallback(call.op, &call.stack);
    // It takes the results' device from the first tensor, which may have been a number.
    for (size_t i = 0; i < call.size(); ++i) {
      if (call[i].isTensor() && call[i].toTensor().defined() && call[i].toTensor().is_cpu())
        call[i] = call[i].toTensor().to(arguments.place);
    }
  });
}

}  // namespace torch_xla_triton::tensors
