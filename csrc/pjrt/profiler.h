// A profiler that torch_xla accepts. It crashes at the end of a trace if the plugin has none, as
// the host's does, or one with a longer table than its own, as the CUDA plugin does.
#pragma once

#include "pjrt_c_api.h"

namespace torch_xla_triton {

// The list `extensions`, with a profiler extension put in front. One per process.
PJRT_Extension_Base* WithCompatibleProfiler(PJRT_Extension_Base* extensions);

}  // namespace torch_xla_triton
