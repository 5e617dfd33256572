// What every handler of a Triton custom call shares: its attributes, buffers and error reporting.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "csrc/ffi/parameters.h"
#include "xla/ffi/api/ffi.h"

namespace torch_xla_triton {

namespace ffi = xla::ffi;

using Words = ffi::Span<const int64_t>;

inline constexpr char kKernelCallTarget[] = "triton_kernel_call";

struct KernelCall {
  std::string_view name;
  std::string_view digest;
  Words grid;
  Words parameters;
};

// Appends the signature common to all Triton custom calls to `binding`. `aliases` pairs the
// buffer of each operand that is updated in place with that of its result.
template <typename Binding>
auto BindKernelCall(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("name")
      .template Attr<std::string_view>("digest")
      .template Attr<Words>("grid")
      .template Attr<Words>("parameters")
      .template Attr<Words>("aliases");
}

// Operands, then results.
inline std::vector<Buffer> CollectBuffers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    ffi::AnyBuffer buffer = operands.get<ffi::AnyBuffer>(i).value();
    buffers.push_back({buffer.untyped_data(), buffer.size_bytes(), /*is_result=*/false});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    ffi::AnyBuffer buffer = *results.get<ffi::AnyBuffer>(i).value();
    buffers.push_back({buffer.untyped_data(), buffer.size_bytes(), /*is_result=*/true});
  }
  return buffers;
}

// The same, for a launch. Some of XLA's passes drop the aliasing that a custom call asks for, and
// the kernel would then update uninitialised memory.
inline std::vector<Buffer> CollectBuffers(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                          Words aliases) {
  std::vector<Buffer> buffers = CollectBuffers(operands, results);
  for (size_t i = 0; i + 1 < aliases.size(); i += 2) {
    if (buffers.at(aliases[i]).address != buffers.at(aliases[i + 1]).address) {
      throw std::runtime_error("XLA did not give it the buffer that it updates in place");
    }
  }
  return buffers;
}

// An error whose message already says what failed.
struct NamedFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a message says has failed. It is put into words only after a failure.
struct Subject {
  std::string_view kernel_name;  // Empty for a batch as a whole.

  std::string Failed() const {
    if (kernel_name.empty()) return "A batch of Triton kernels failed";
    return "Triton kernel '" + std::string(kernel_name) + "' failed";
  }
};

template <typename Body>
void NameFailure(Subject subject, Body body) {
  try {
    body();
  } catch (const NamedFailure&) {
    throw;
  } catch (const std::exception& failure) {
    std::string start = subject.Failed(), message = failure.what();
    throw NamedFailure(message.find(start) != message.npos ? message : start + ": " + message);
  }
}

// No exception may cross into the plugin.
template <typename Body>
ffi::Error ReportFailure(Subject subject, Body body) {
  try {
    NameFailure(subject, body);
    return ffi::Error::Success();
  } catch (const NamedFailure& failure) {
    return ffi::Error::Internal(failure.what());
  }
}

}  // namespace torch_xla_triton
