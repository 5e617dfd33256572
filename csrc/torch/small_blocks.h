// Makes the small allocations of tracing cheap.
//
// A step allocates some ten blocks for each tensor and node, and its sync frees them all at once.
// glibc keeps only seven free blocks of each size at hand. It merges the others and splits them
// again in the next step, which takes a quarter of the time of tracing. So a thread that traces
// keeps the blocks that it frees. They stay ordinary blocks of `malloc`, which any code may free.
#pragma once

#include <string>
#include <vector>

namespace torch_xla_triton::tensors {

// Redirects `new` and `delete` in these files, in ours and in the C++ library. It does nothing if
// the process has replaced glibc's allocator.
void ReuseSmallBlocks(std::vector<std::string> libraries);
// From now until it ends, this thread keeps the blocks that those libraries free.
void KeepSmallBlocksInThisThread();

}  // namespace torch_xla_triton::tensors
