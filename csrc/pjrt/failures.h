// Finds the checks that have failed on the device, and the buffers that follow from them. See
// Note [Checks] in xla/checks.py.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "csrc/linking/execution_request.h"
#include "pjrt_c_api.h"

namespace torch_xla_triton {

// The position of a spoiled argument, or the message of one of the program's own checks.
using Cause = std::variant<int64_t, std::string>;
// Takes a program, its report, and the positions of its spoiled arguments. Gives the positions of
// its spoiled results, with their causes. Only `FailureOf` and `TakeFailure` call it.
using Explain = std::function<std::vector<std::pair<int64_t, Cause>>(
    const std::string& program, const std::vector<int64_t>& report,
    const std::vector<int64_t>& spoiled)>;

void ExplainFailuresWith(Explain explain);

// If `report_length` is not 0, the last of the program's results is its report.
void NoteProgram(PJRT_LoadedExecutable* executable, std::string program, size_t result_count,
                 size_t report_length);
void ForgetProgram(PJRT_LoadedExecutable* executable);
// For one that has been queued. It starts to copy the report, and waits for nothing.
void NoteExecution(const PJRT_Api& plugin, const PJRT_LoadedExecutable_Execute_Args& execution,
                   Starter starter);
void ForgetBuffer(const PJRT_Api& plugin, PJRT_Buffer* buffer);

// The message, if the buffer is spoiled. It waits for no graph but those that the buffer needs.
std::optional<std::string> FailureOf(const PJRT_Api& plugin, PJRT_Buffer* buffer);
// Whether a graph before the buffer's own may have spoiled it. It waits only for those graphs.
bool MayFollowFromFailure(const PJRT_Api& plugin, PJRT_Buffer* buffer);
// For part of a report.
bool HasFailedRecord(const std::vector<int64_t>& records);
// A failure of this thread's graphs that no read has raised, and that has spoiled a live buffer.
// Without `waits`, it has to be known already, and a later graph must have used that buffer.
std::optional<std::string> TakeFailure(bool waits);

}  // namespace torch_xla_triton
