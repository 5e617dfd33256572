// Reads a batch: one custom call that stands for a run of launches.
//
//   calls    the attributes of each distinct launch, named "0", "1" and so on
//   steps    for each launch, in order: its call, its numbers of operands and of results, and then
//            the batch's buffer for each of those
//   key      equal only for batches whose calls and steps are
//   aliases  as for a launch
#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {

inline constexpr char kKernelBatchTarget[] = "triton_kernel_batch";
inline constexpr Subject kWholeBatch{};

template <typename Binding>
auto BindBatch(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("key")
      .template Attr<ffi::Dictionary>("calls")
      .template Attr<Words>("steps")
      .template Attr<Words>("aliases");
}

struct Step {
  // Its place in the batch, and that of its call in `calls`.
  size_t position, call_number;
  KernelCall call;
  // As the launch would have got them on its own, and their places among the batch's.
  std::vector<Buffer> buffers;
  std::vector<size_t> places;
};

// `buffers` are the batch's. Throws if it is damaged, or if XLA made an input share with an output.
void ForEachStep(const ffi::Dictionary& calls, Words steps, Words aliases,
                 const std::vector<Buffer>& buffers, const std::function<void(const Step&)>& visit);

}  // namespace torch_xla_triton
