// Redirects one library's calls of a function that it imports. Other libraries are not affected.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

namespace torch_xla_triton {

// The address through which `library` calls `name`.
inline void** FindImport(void* library, const char* name) {
  link_map* map;
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) throw std::runtime_error(dlerror());
  std::array<uintptr_t, DT_NUM> values{};
  for (const Elf64_Dyn* entry = map->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
  }
  auto* symbols = reinterpret_cast<const Elf64_Sym*>(values[DT_SYMTAB]);
  auto* names = reinterpret_cast<const char*>(values[DT_STRTAB]);
  // A library that was built with -fno-plt, as conda-forge's are, has its calls in the second list.
  for (auto [list, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    auto* relocations = reinterpret_cast<const Elf64_Rela*>(values[list]);
    for (size_t i = 0; i < values[bytes] / sizeof(Elf64_Rela); ++i) {
      const auto kind = ELF64_R_TYPE(relocations[i].r_info);
      if ((kind == R_X86_64_JUMP_SLOT || kind == R_X86_64_GLOB_DAT) &&
          std::strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name) == 0) {
        return reinterpret_cast<void**>(map->l_addr + relocations[i].r_offset);
      }
    }
  }
  return nullptr;
}

// False if the library at `path` does not import `name`.
inline bool ReplaceImport(const std::string& path, const char* name, void* function) {
  void** import = FindImport(dlopen(path.c_str(), RTLD_LAZY), name);
  if (import == nullptr) return false;
  uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  auto* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(import) & -page_bytes);
  if (mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0) {
    throw std::runtime_error("the imports of " + path + " cannot be written");
  }
  *import = function;
  return true;
}

}  // namespace torch_xla_triton
