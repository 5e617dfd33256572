// The PJRT plugin that torch_xla loads: a stock plugin's table with a few entries replaced.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "csrc/linking/execution_request.h"
#include "csrc/pjrt/admission.h"
#include "csrc/pjrt/compile_cache.h"
#include "csrc/pjrt/rehearsal.h"
#include "pjrt_c_api.h"

namespace torch_xla_triton {

struct Changes {
  // The HloModuleProto to compile in the program's place.
  std::string program;
  // A serialized CompileOptionsProto, for this program alone.
  std::string compile_options;
  std::vector<ProgramResult> results = {};
  // How many numbers its last result has, if that is the report of Note [Checks].
  size_t report_length = 0;
  // The positions of the results that it sends ahead. See Note [Early results].
  std::vector<int64_t> early_results = {};
  // Kept until the compilation has ended.
  std::shared_ptr<void> report = {};
};

// Takes a serialized HloModuleProto, the size of the largest buffer that the device has room for,
// and a way to try programs out. If it throws, the compilation fails with its message.
using Rewrite = std::function<Changes(std::string_view program, int64_t room, const Rehearsal&)>;

// Makes GetPjrtApi() serve `plugin` under `platform_name`. torch_xla aborts on the name "cuda".
// `compile_options`, a serialized CompileOptionsProto, is merged into those of every compilation.
void AdaptPlugin(const PJRT_Api& plugin, std::string platform_name, std::string compile_options,
                 ExecutableStore store, Rewrite rewrite);

// Makes GetPjrtApi() serve a plugin that fails to start with `reason`. torch_xla raises that as an
// exception on every use of the device, whereas an exception from Python makes it abort.
void RefuseToStart(std::string reason);

SetExecutionRequest RequestOfThisThread;

// For a process that was forked after the plugin had started. It frees no buffer from then on.
void LeavePluginToParent();

}  // namespace torch_xla_triton

extern "C" __attribute__((visibility("default"))) const PJRT_Api* GetPjrtApi();
