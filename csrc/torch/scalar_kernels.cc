// Lends a dimension to a tensor that has none. dispatch/rules.py says why.
#include <ATen/ops/view_copy.h>

#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {

void TakeScalars(const std::string& name, size_t shaped_like) {
  Override(name, c10::DispatchKey::XLA, [shaped_like](const OperatorCall& call) {
    if (call[0].toTensor().dim()) return call.PassOn();
    Tensor model = call[shaped_like].toTensor();
    auto reshape = [](c10::IValue& value, at::IntArrayRef sizes) {
      Bare bare;
      value = at::view_copy(value.toTensor(), sizes);
    };
    for (size_t i = 0; i < call.size(); ++i) {
      if (call[i].isTensor() && !call[i].toTensor().dim()) reshape(call[i], {1});
    }
    call.PassOn();
    for (size_t i = 0; i < call.size(); ++i) reshape(call[i], model.sizes());
  });
}

}  // namespace torch_xla_triton::tensors
