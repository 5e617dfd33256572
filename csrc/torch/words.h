// Keys that are made of a few numbers, and a cache for them.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <memory>
#include <vector>

namespace torch_xla_triton::tensors {

class Words {
 public:
  void Add(uint64_t word) {
    words_.push_back(word);
    digest_ = (digest_ ^ word) * 0x9e3779b97f4a7c15;
    digest_ = (digest_ ^ (digest_ >> 29)) + 1;
  }
  void Add(c10::IntArrayRef numbers) {
    Add(numbers.size());
    for (int64_t number : numbers) Add(uint64_t(number));
  }

  c10::ArrayRef<uint64_t> words() const { return words_; }
  uint64_t digest() const { return digest_; }

 private:
  c10::SmallVector<uint64_t, 48> words_;
  uint64_t digest_ = 0;
};

// It starts afresh when it is full. Of two keys with one digest, it keeps the later.
template <typename Value>
class ByWords {
 public:
  explicit ByWords(size_t capacity) : capacity_(capacity) {}

  // Null if there is none. It lasts until the cache next changes.
  const Value* Find(const Words& key) const {
    auto found = entries_.find(key.digest());
    bool is_there = found != entries_.end() && key.words().equals(found->second.key);
    return is_there ? &found->second.value : nullptr;
  }

  const Value& Put(const Words& key, Value value) {
    if (entries_.size() == capacity_) Clear();
    entries_.erase(key.digest());
    return entries_.emplace(key.digest(), Entry{key.words().vec(), std::move(value)})
        .first->second.value;
  }

  void Clear() { entries_.clear(); }

 private:
  struct Entry {
    std::vector<uint64_t> key;
    Value value;
  };

  const size_t capacity_;
  ska::flat_hash_map<uint64_t, Entry> entries_;
};

}  // namespace torch_xla_triton::tensors
