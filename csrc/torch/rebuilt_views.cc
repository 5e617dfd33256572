#include "csrc/torch/rebuilt_views.h"

#include <ATen/core/VariableHooksInterface.h>
#include <torch/csrc/autograd/function.h>

#include <set>

#include "csrc/torch/method_tables.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

using AutogradHooks = at::impl::VariableHooksInterface;
using BackwardStep = std::shared_ptr<torch::autograd::Node>;

const BackwardStep& (*pytorchs_grad_fn)(const AutogradHooks*, const at::TensorBase&);

struct CopyGradient : torch::autograd::FunctionPreHook {
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& given) override {
    return {given[0].defined() ? given[0].clone() : given[0]};
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

// CUDA also repeats the views that change what an element means. It may have no others to replace.
bool WouldCopyOnCuda(const torch::autograd::Node* step, const Tensor& base) {
  static const auto& repeated = *new std::set<std::string>{
      "ViewAsRealBackward0", "ViewAsComplexBackward0", "ConjBackward0", "NegViewBackward0"};
  const BackwardStep of_base = torch::autograd::impl::gradient_edge(base).function;
  for (; step && step != of_base.get(); step = step->next_edge(0).function.get()) {
    if (!repeated.count(step->name())) return true;
  }
  return false;
}

const BackwardStep& GradFn(const AutogradHooks* hooks, const at::TensorBase& tensor) {
  const auto* view =
      tensor.is_xla() ? torch::autograd::impl::get_view_autograd_meta(tensor) : nullptr;
  if (!view || !view->has_bw_view()) return pytorchs_grad_fn(hooks, tensor);
  const uint32_t earlier_version = view->get_attr_version();
  const BackwardStep& step = pytorchs_grad_fn(hooks, tensor);
  const Tensor& base = view->get_backward_view().base_;
  if (view->get_attr_version() != earlier_version && Followed(base) &&
      WouldCopyOnCuda(step.get(), base)) {
    step->add_pre_hook(std::make_unique<CopyGradient>());
  }
  return step;
}

}  // namespace

void CopyGradientsOfRebuiltViews() {
  if (pytorchs_grad_fn) return;
  void** slot = MethodTable(*at::impl::GetVariableHooks()) + SlotOf(&AutogradHooks::grad_fn);
  pytorchs_grad_fn = reinterpret_cast<decltype(pytorchs_grad_fn)>(*slot);
  Overwrite(slot, reinterpret_cast<void*>(GradFn));
}

}  // namespace torch_xla_triton::tensors
