#include "csrc/torch/small_blocks.h"

#include <gnu/libc-version.h>
#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <new>

#include "csrc/linking/imports.h"

namespace torch_xla_triton::tensors {
namespace {

// glibc's blocks have room for 24, 40, 56, ... bytes, and each such size up to 2 KiB is a class.
// The lists of a step's tensors are larger. For those, each doubling has eight classes.
constexpr size_t kExactClasses = 128, kSizeClasses = kExactClasses + 8 * 8;
constexpr size_t CapacityOf(size_t size_class) {
  if (size_class < kExactClasses) return 16 * size_class + 8;
  return (8 + size_class % 8) << (8 + (size_class - kExactClasses) / 8);
}
// The last class whose capacity is at most `bytes`.
constexpr size_t ClassWithin(size_t bytes) {
  if (bytes < CapacityOf(kExactClasses)) return (bytes - 8) / 16;
  size_t shift = 60 - __builtin_clzl(bytes);
  return kExactClasses + 8 * (shift - 8) + (bytes >> shift) % 8;
}
// The first class whose capacity is at least `bytes`.
constexpr size_t ClassFor(size_t bytes) {
  return ClassWithin(std::max(bytes, CapacityOf(1)) - 1) + 1;
}
constexpr size_t kLargestBlock = CapacityOf(kSizeClasses - 1), kMaxFreeBytes = 32 << 20;

constexpr bool AreClassesConsistent() {
  for (size_t each = 1; each < kSizeClasses; ++each) {
    size_t capacity = CapacityOf(each);
    if (ClassWithin(capacity) != each || ClassWithin(capacity - 1) != each - 1) return false;
  }
  return true;
}
static_assert(AreClassesConsistent());

// The free blocks of one size. It is no `std::vector`, which would call the `new` that it serves.
// Nor is it a list through the blocks, which have mostly left the CPU's caches by the next step.
class BlockStack {
 public:
  // Null if there is none.
  void* Pop() {
    constexpr size_t kLookAhead = 4;
    if (size_ > kLookAhead) __builtin_prefetch(blocks_[size_ - 1 - kLookAhead], /*rw=*/1);
    return size_ ? blocks_[--size_] : nullptr;
  }

  bool TryPush(void* block) {
    if (size_ == capacity_) {
      size_t capacity = 2 * capacity_ + 256;
      void* larger = std::realloc(blocks_, capacity * sizeof(void*));
      if (!larger) return false;
      blocks_ = static_cast<void**>(larger);
      capacity_ = capacity;
    }
    blocks_[size_++] = block;
    return true;
  }

  void Clear() {
    while (void* block = Pop()) std::free(block);
    std::free(blocks_);
    *this = {};
  }

 private:
  void** blocks_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

class FreeBlocks {
 public:
  ~FreeBlocks() { Clear(); }

  // Null if there is none.
  void* Take(size_t size_class) {
    void* block = stacks_[size_class].Pop();
    if (block) bytes_ -= CapacityOf(size_class);
    return block;
  }

  void Keep(void* block, size_t capacity) {
    // Blocks pile up here when other threads or libraries allocate them.
    if (bytes_ > kMaxFreeBytes) Clear();
    size_t size_class = ClassWithin(capacity);
    if (!stacks_[size_class].TryPush(block)) return std::free(block);
    bytes_ += CapacityOf(size_class);
  }

 private:
  void Clear() {
    for (BlockStack& stack : stacks_) stack.Clear();
    bytes_ = 0;
  }

  std::array<BlockStack, kSizeClasses> stacks_;
  size_t bytes_ = 0;
};

// A key is quicker to read than a library's `thread_local`, and it is null once its thread ends.
const pthread_key_t free_blocks_key = [] {
  pthread_key_t key;
  pthread_key_create(&key, [](void* blocks) { delete static_cast<FreeBlocks*>(blocks); });
  return key;
}();

FreeBlocks* ThisThreadsBlocks() {
  return static_cast<FreeBlocks*>(pthread_getspecific(free_blocks_key));
}

void* NewBlock(size_t size) {
  if (FreeBlocks* blocks = size <= kLargestBlock ? ThisThreadsBlocks() : nullptr) {
    size_t size_class = ClassFor(size);
    if (void* kept = blocks->Take(size_class)) return kept;
    size = CapacityOf(size_class);
  }
  if (void* fresh = std::malloc(size)) return fresh;
  throw std::bad_alloc();
}

// glibc keeps a block's size and three flags in the word before it. `malloc_usable_size` would also
// read the next block's, which is seldom in the CPU's caches.
size_t CapacityOfBlock(void* memory) {
  constexpr size_t kFlags = 7, kIsMapped = 2;
  size_t word = static_cast<const size_t*>(memory)[-1];
  return word & kIsMapped ? malloc_usable_size(memory) : (word & ~kFlags) - sizeof(word);
}

void DeleteBlock(void* memory) {
  FreeBlocks* blocks = memory ? ThisThreadsBlocks() : nullptr;
  size_t capacity = blocks ? CapacityOfBlock(memory) : SIZE_MAX;
  capacity <= kLargestBlock ? blocks->Keep(memory, capacity) : std::free(memory);
}

// Spares a look at the block, which may have left the CPU's caches.
void DeleteBlockOfSize(void* memory, size_t size) {
  // Whoever has allocated it, glibc has rounded its size up to such a class.
  if (size > CapacityOf(kExactClasses - 1)) return DeleteBlock(memory);
  FreeBlocks* blocks = memory ? ThisThreadsBlocks() : nullptr;
  blocks ? blocks->Keep(memory, CapacityOf(ClassFor(size))) : std::free(memory);
}

template <typename Function>
std::string FileOf(Function* function) {
  Dl_info library{};
  return dladdr(reinterpret_cast<void*>(function), &library) ? library.dli_fname : "";
}

// Whether `new` is the C++ library's own, and gets its blocks from glibc. It asks about relatives
// of `malloc` and `new`, since taking a function's address changes how that function is linked.
bool UsesGlibcsAllocator() {
  return FileOf(malloc_usable_size) == FileOf(gnu_get_libc_version) &&
         FileOf<void*(size_t, const std::nothrow_t&)>(operator new) == FileOf(std::get_new_handler);
}

}  // namespace

void ReuseSmallBlocks(std::vector<std::string> libraries) {
  if (!UsesGlibcsAllocator()) return;
  libraries.push_back(FileOf(NewBlock));
  // The C++ library allocates strings that the others free.
  libraries.push_back(FileOf(std::get_new_handler));
  for (const std::string& path : libraries) {
    for (const char* name : {"_Znwm", "_Znam"})
      ReplaceImport(path, name, reinterpret_cast<void*>(NewBlock));
    for (const char* name : {"_ZdlPv", "_ZdaPv"})
      ReplaceImport(path, name, reinterpret_cast<void*>(DeleteBlock));
    for (const char* name : {"_ZdlPvm", "_ZdaPvm"})
      ReplaceImport(path, name, reinterpret_cast<void*>(DeleteBlockOfSize));
  }
}

void KeepSmallBlocksInThisThread() {
  if (!ThisThreadsBlocks()) pthread_setspecific(free_blocks_key, new FreeBlocks);
}

}  // namespace torch_xla_triton::tensors
