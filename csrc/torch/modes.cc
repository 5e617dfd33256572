#include "csrc/torch/modes.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/python_variable.h>

#include <atomic>
#include <mutex>

#include "csrc/torch/kernels.h"
#include "csrc/torch/node_facts.h"
#include "csrc/torch/required_imports.h"

// Its header would add a third to the time of the build.
namespace torch::jit {
pybind11::object toPyObject(c10::IValue value);
}

// The constructor of every lazy node that has operands. C++ has no way to name one.
#define NODE_CONSTRUCTOR \
  "_ZN5torch4lazy4NodeC2ENS0_6OpKindEN3c108ArrayRefINS0_5ValueEEEOSt6vectorINS0_5ShapeESaIS8_EEm"
void ConstructLazyNode(torch::lazy::Node*, torch::lazy::OpKind, torch::lazy::OpList,
                       std::vector<torch::lazy::Shape>&&, size_t) asm(NODE_CONSTRUCTOR);

namespace torch_xla_triton::tensors {
namespace {

class Tf32Setting {
 public:
  explicit Tf32Setting(const char* kind) : kind_(kind) {}

  bool IsAllowed() {
    std::lock_guard lock(mutex_);
    const std::string& own = Own();
    if (override_ && own != overridden_) override_.reset();
    return override_.value_or(own == "tf32");
  }

  void Override(bool is_allowed) {
    std::lock_guard lock(mutex_);
    override_ = is_allowed;
    overridden_ = Own();
  }

 private:
  // `allow_tf32` and `set_float32_matmul_precision` write this too.
  const std::string& Own() {
    // Each call of an operator asks, and PyTorch's own answer takes many lookups.
    if (sources_.empty()) {
      auto& settings = at::globalContext().fp32_precision;
      for (auto [backend, kind] : {std::pair("cuda", kind_), {"cuda", "all"}, {"generic", "all"}})
        sources_.emplace_back(&settings.at(backend).at(kind), "");
    }
    for (auto& [source, seen] : sources_) {
      if (*source == seen) continue;
      seen = *source;
      own_ = at::globalContext().float32Precision("cuda", kind_);
    }
    return own_;
  }

  const char* kind_;
  // The settings that `own_` follows from, and what each was then.
  std::vector<std::pair<const std::string*, std::string>> sources_;
  std::string own_, overridden_;
  std::optional<bool> override_;
  std::mutex mutex_;
};

Tf32Setting product_tf32("matmul"), convolution_tf32("conv");

struct DeterminismMark final : torch::lazy::UserMetaData {};
// Never destroyed, since a thread may trace while the process ends.
auto& convolutions_mark = *new std::shared_ptr<DeterminismMark>(new DeterminismMark);
auto& everything_mark = *new std::shared_ptr<DeterminismMark>(new DeterminismMark);
std::atomic<Determinism> determinism_of_last_graph = Determinism::kNothing;
std::atomic<bool> must_be_portable = false;

void ConstructMarkedNode(torch::lazy::Node* node, torch::lazy::OpKind kind,
                         torch::lazy::OpList operands, std::vector<torch::lazy::Shape>&& shapes,
                         size_t output_count) {
  ConstructLazyNode(node, kind, operands, std::move(shapes), output_count);
  StampNode(*node, operands);
  MarkDeterminism(*node);
}

void CallInPython(const OperatorCall& call, pybind11::handle function) {
  namespace py = pybind11;
  py::gil_scoped_acquire gil;
  py::list args;
  py::dict kwargs;
  size_t position = 0;
  for (const c10::Argument& argument : call.op.schema().arguments()) {
    py::object value = torch::jit::toPyObject(call[position++]);
    if (argument.kwarg_only()) {
      kwargs[argument.name().c_str()] = value;
    } else {
      args.append(value);
    }
  }
  py::object results = function(*args, **kwargs);
  call.stack.resize(call.first);
  for (py::handle result : py::isinstance<py::tuple>(results) ? results : py::make_tuple(results))
    call.stack.emplace_back(result.is_none() ? Tensor() : THPVariable_Unpack(result.ptr()));
}

void Divert(const std::string& name, pybind11::object function,
            bool (*applies)(at::ScalarType type)) {
  // The kernel outlives the interpreter, so it never lets go of the function.
  Override(name, c10::DispatchKey::XLA,
           [function = function.release(), applies](const OperatorCall& call) {
             if (!applies(call[1].toTensor().scalar_type())) return call.PassOn();
             CallInPython(call, function);
           });
}

}  // namespace

bool ProductsMayUseTf32() { return product_tf32.IsAllowed(); }

// Without cuDNN, PyTorch builds a convolution from cuBLAS's products.
bool ConvolutionsMayUseTf32() {
  return (at::globalContext().userEnabledCuDNN() ? convolution_tf32 : product_tf32).IsAllowed();
}

void OverrideTf32(bool is_allowed) {
  product_tf32.Override(is_allowed);
  convolution_tf32.Override(is_allowed);
}

bool MustFillNewMemory() {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

bool MustBePortable() { return must_be_portable; }

bool SetPortable(bool wanted) { return must_be_portable.exchange(wanted); }

uint64_t OperatorModes() {
  at::Context& context = at::globalContext();
  uint64_t modes = uint64_t(c10::get_default_dtype_as_scalartype());
  for (bool flag :
       {ProductsMayUseTf32(), ConvolutionsMayUseTf32(), context.allowFP16ReductionCuBLAS(),
        context.allowBF16ReductionCuBLAS(), context.deterministicAlgorithms(),
        context.deterministicAlgorithmsWarnOnly(), context.deterministicCuDNN(),
        MustFillNewMemory(), context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(),
        context.userEnabledCuDNNSDP(), context.userEnabledMathSDP(),
        context.allowFP16BF16ReductionMathSDP(), MustBePortable()}) {
    modes = modes << 1 | flag;
  }
  // PyTorch reorders the others by itself, when it first runs attention on some GPUs.
  return modes << 1 | (context.sDPPriorityOrder()[0] == at::SDPBackend::math);
}

void DivertProduct(const std::string& name, pybind11::object function) {
  Divert(name, std::move(function), [](at::ScalarType type) {
    if (type == at::kHalf) return !at::globalContext().allowFP16ReductionCuBLAS();
    if (type == at::kBFloat16) return !at::globalContext().allowBF16ReductionCuBLAS();
    return type == at::kFloat && ProductsMayUseTf32();
  });
}

void DivertConvolution(const std::string& name, pybind11::object function) {
  Divert(name, std::move(function),
         [](at::ScalarType type) { return type == at::kFloat && !ConvolutionsMayUseTf32(); });
}

void MarkDeterminism(torch::lazy::Node& node) {
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms()) {
    node.SetUserMetadata(everything_mark);
  } else if (context.deterministicCuDNN()) {
    node.SetUserMetadata(convolutions_mark);
  }
}

void MarkDeterministicNodes(const std::string& path) {
  ReplaceRequiredImport(path, NODE_CONSTRUCTOR, ConstructMarkedNode);
}

Determinism NoteDeterminism(const std::vector<const torch::lazy::Node*>& nodes) {
  Determinism most = Determinism::kNothing;
  for (const torch::lazy::Node* node : nodes) {
    if (node->user_metadata() == everything_mark.get()) most = Determinism::kEverything;
    if (node->user_metadata() == convolutions_mark.get())
      most = std::max(most, Determinism::kConvolutions);
  }
  return determinism_of_last_graph = most;
}

Determinism DeterminismOfLastGraph() { return determinism_of_last_graph; }

}  // namespace torch_xla_triton::tensors
