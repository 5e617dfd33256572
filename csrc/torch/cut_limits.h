// The figures that decide where a graph is cut. See Note [Cuts] in runtime/cuts.py.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_xla_triton::tensors {

// Tests lower these. A *size* counts nodes, and more for each matrix product.
struct CutLimits {
  // With this many nodes traced since all were last run, they run whether or not they repeat.
  size_t pending_nodes = 1 << 17;
  // The same for the bytes of inputs that only the pending graph keeps alive.
  int64_t pending_bytes = int64_t(1) << 31;
  // The size from which a loop starts to run before anything asks for its results.
  size_t pending_loop_size = 1 << 14;
  // A loop is cut if it has this many equal rounds, and this size in all. A model has fewer layers.
  size_t loop_rounds = 128, loop_size = 1024;
  // The size of a loop's parts.
  size_t part_size = 256;
  // Any longer run of nodes is cut.
  size_t longest_part = SIZE_MAX;
  // How many sizes of a small graph are compiled, before others are tried on the host.
  size_t compiled_sizes = 8;
};

inline CutLimits cut_limits;

}  // namespace torch_xla_triton::tensors
