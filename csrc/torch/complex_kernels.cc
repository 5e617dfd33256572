// Complex numbers, which torch_xla often gets wrong. dispatch/complex_numbers.py says how.
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real_copy.h>
#include <torch/csrc/autograd/python_variable.h>

#include "csrc/torch/cpu_trips.h"
#include "csrc/torch/kernels.h"

// Its header would add a third to the time of the build.
namespace torch::jit {
pybind11::object toPyObject(c10::IValue value);
}

namespace torch_xla_triton::tensors {
namespace {

struct Arguments {
  bool is_complex = false;
  bool is_wide = false;
  bool has_complex_number = false;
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
      has_complex_number |= value.toTensor().defined() && value.toTensor().is_complex();
    } else if (value.isDevice()) {
      place = value.toDevice();
    } else if (value.isList() && !value.isIntList()) {
      for (const c10::IValue& item : value.toListRef()) Add(item);
    } else {
      has_complex_number |= value.isComplexDouble();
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

// False if the formula gives NotImplemented.
bool ComputeBy(pybind11::handle formula, const OperatorCall& call, std::optional<int> dtype) {
  namespace py = pybind11;
  py::gil_scoped_acquire gil;
  py::dict arguments;
  int position = 0;
  for (const c10::Argument& argument : call.op.schema().arguments()) {
    const c10::IValue& value = call[position];
    arguments[argument.name().c_str()] = position++ == dtype && value.isInt()
                                             ? py::cast(value.toScalarType())
                                             : torch::jit::toPyObject(value);
  }
  py::object result = formula(arguments);
  if (!THPVariable_Check(result.ptr())) return false;
  call.Return(THPVariable_Unpack(result.ptr()));
  return true;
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

void DivertComplex(const std::string& name, bool takes_single_precision,
                   pybind11::object function) {
  std::optional<int> dtype = FindOperator(name).schema().argumentIndexWithName("dtype");
  // The kernel outlives the interpreter, so it never lets go of the function.
  pybind11::handle formula = function.release();
  Override(name, c10::DispatchKey::XLA, [=](const OperatorCall& call) {
    Arguments arguments;
    for (size_t i = 0; i < call.size(); ++i) arguments.Add(call[i]);
    if (dtype && call[*dtype].isInt()) arguments.Add(call[*dtype].toScalarType());
    bool is_right = !arguments.is_complex || (takes_single_precision && !arguments.is_wide);
    if (is_right && !arguments.has_complex_number) return call.PassOn();
    if (!formula.is_none() && ComputeBy(formula, call, dtype)) return;
    RunOnCpu(call.op, &call.stack);
    // It takes the results' device from the first tensor, which may have been a number.
    for (size_t i = 0; i < call.size(); ++i) {
      if (call[i].isTensor() && call[i].toTensor().defined() && call[i].toTensor().is_cpu())
        call[i] = call[i].toTensor().to(arguments.place);
    }
  });
}

}  // namespace torch_xla_triton::tensors
