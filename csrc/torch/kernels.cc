#include "csrc/torch/kernels.h"

#include <torch/library.h>

#include <map>

namespace torch_xla_triton::tensors {
namespace {

struct Kernel final : c10::OperatorKernel {
  Kernel(c10::SafeKernelFunction before, std::function<void(const OperatorCall&)> body)
      : before(std::move(before)), body(std::move(body)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    body({op, keys, *stack, before, stack->size() - op.schema().arguments().size()});
  }

  c10::SafeKernelFunction before;
  std::function<void(const OperatorCall&)> body;
};

// PyTorch warns of a kernel that replaces another.
struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

auto& overrides = *new decltype(TakeOverrides());

}  // namespace

std::vector<std::tuple<std::string, std::string, std::string>> TakeOverrides() {
  return std::exchange(overrides, {});
}

c10::OperatorHandle FindOperator(const std::string& name) {
  if (name.find("::") == name.npos) return FindOperator("aten::" + name);
  size_t dot = std::min(name.find('.'), name.size());
  std::string overload = name.substr(std::min(dot + 1, name.size()));
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                        overload.c_str());
}

void Override(const std::string& name, c10::DispatchKey key,
              std::function<void(const OperatorCall&)> kernel, const char* file) {
  overrides.emplace_back(name, c10::toString(key), file);
  // Never destroyed, since that would take the kernels away.
  static auto& libraries = *new std::map<std::string, torch::Library>;
  c10::OperatorHandle op = FindOperator(name);
  std::string space(*op.operator_name().getNamespace());
  torch::Library& library =
      libraries.try_emplace(space, torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__)
          .first->second;
  auto functor =
      std::make_unique<Kernel>(op.getComputedKernelForDispatchKey(key), std::move(kernel));
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  library.impl(name.c_str(),
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(functor))));
}

}  // namespace torch_xla_triton::tensors
