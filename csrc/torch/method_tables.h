// Replaces a virtual method for all objects of a class that is not ours.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace torch_xla_triton::tensors {

template <typename Object>
void** MethodTable(const Object& object) {
  return *reinterpret_cast<void** const*>(&object);
}

// In the Itanium ABI, a pointer to a virtual method holds the method's byte offset in the table.
// Its lowest bit, where that is set, only marks it as virtual.
template <typename Method>
size_t SlotOf(Method method) {
  size_t offset;
  std::memcpy(&offset, &method, sizeof(offset));
  return offset / sizeof(void*);
}

inline void Overwrite(void** slot, void* method) {
  uintptr_t page_size = sysconf(_SC_PAGESIZE);
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) & ~(page_size - 1));
  TORCH_CHECK(mprotect(page, page_size, PROT_READ | PROT_WRITE) == 0,
              "Cannot replace a method of XLA tensors: mprotect: ", std::strerror(errno));
  *slot = method;
}

}  // namespace torch_xla_triton::tensors
