// Reads an attribute that is a sequence of 64-bit words, and checks the range of each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

namespace torch_xla_triton {

[[noreturn]] inline void Damaged(const std::string& what) {
  throw std::invalid_argument("its custom call is damaged: " + what);
}

class Reader {
 public:
  Reader(const int64_t* words, size_t count) : next_(words), end_(words + count) {}

  bool done() const { return next_ == end_; }

  int64_t Read(const char* what, int64_t min = std::numeric_limits<int64_t>::min(),
               int64_t max = std::numeric_limits<int64_t>::max()) {
    if (done() || *next_ < min || *next_ > max) Refuse(what);
    return *next_++;
  }

 private:
  [[noreturn]] void Refuse(const std::string& what) const {
    if (done()) Damaged(what + " is missing");
    Damaged(what + " " + std::to_string(*next_) + " is out of range");
  }

  const int64_t* next_;
  const int64_t* end_;
};

}  // namespace torch_xla_triton
