#include "csrc/pjrt/nccl.h"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <iterator>

#include "csrc/linking/imports.h"

namespace torch_xla_triton {
namespace {

constexpr int kInvalidArgument = 4;
// Of each ncclDataType_t.
constexpr size_t kElementBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

std::atomic<void*> old_nccl;

template <typename... Arguments>
int Call(void* library, const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

int AllToAllOfOldNccl(const void* send, void* receive, size_t count, int type, void* communicator,
                      void* stream) {
  return AllToAll(old_nccl, send, receive, count, type, communicator, stream);
}

void* FindSymbol(void* library, const char* name) {
  if (std::strcmp(name, "ncclAlltoAll") != 0 || dlsym(library, name)) return dlsym(library, name);
  old_nccl = library;
  return reinterpret_cast<void*>(AllToAllOfOldNccl);
}

}  // namespace

int AllToAll(void* library, const void* send, void* receive, size_t count, int type,
             void* communicator, void* stream) {
  if (type < 0 || size_t(type) >= std::size(kElementBytes)) return kInvalidArgument;
  int ranks;
  int result = Call(library, "ncclCommCount", communicator, &ranks);
  if (result || (result = Call(library, "ncclGroupStart"))) return result;
  for (int peer = 0; peer < ranks && !result; ++peer) {
    size_t offset = peer * count * kElementBytes[type];
    const void* from = static_cast<const char*>(send) + offset;
    void* to = static_cast<char*>(receive) + offset;
    result = Call(library, "ncclSend", from, count, type, peer, communicator, stream);
    if (!result) result = Call(library, "ncclRecv", to, count, type, peer, communicator, stream);
  }
  int ended = Call(library, "ncclGroupEnd");
  return result ? result : ended;
}

// The plugin opens NCCL by its soname, so no other library can take its place. But it looks each
// function up with dlsym when it first calls it, and that one import of the plugin is replaced.
void SupplyAllToAll(const std::string& path) {
  ReplaceImport(path, "dlsym", reinterpret_cast<void*>(FindSymbol));
}

}  // namespace torch_xla_triton
