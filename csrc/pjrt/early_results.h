// Answers a read of a result that its graph has sent ahead. See Note [Early results] in
// passes/early_results.py.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "csrc/ffi/mailbox.h"
#include "pjrt_c_api.h"

namespace torch_xla_triton {

// `positions` are those of the results that the program sends, in that order. None forgets it.
void NoteEarlyResults(PJRT_LoadedExecutable* executable, std::vector<int64_t> positions);

// Null if the program sends nothing. Otherwise it sets the execution's launch id.
std::shared_ptr<Mailbox> OpenMailbox(PJRT_LoadedExecutable_Execute_Args& execution);
// For an execution that has been queued.
PJRT_Error* ExpectEarlyResults(const PJRT_Api& plugin,
                               const PJRT_LoadedExecutable_Execute_Args& execution,
                               std::shared_ptr<Mailbox> box);
void ForgetEarlyResult(PJRT_Buffer* buffer);

// False if the buffer has to be read in the usual way. Otherwise the download has finished.
bool DownloadEarly(const PJRT_Api& plugin, PJRT_Buffer_ToHostBuffer_Args& download);
// Teaches `api` the event that such a download gives. `plugin` must outlive it.
void AcceptEarlyDownloads(const PJRT_Api& plugin, PJRT_Api& api);

// How many downloads have not waited for the end of their graph.
uint64_t EarlyDownloads();

}  // namespace torch_xla_triton
