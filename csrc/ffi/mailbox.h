// Bytes that a graph sends to the host while it runs. See Note [Early results].
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "csrc/cuda/driver.h"
#include "csrc/ffi/parameters.h"
#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton {

inline constexpr char kSendTarget[] = "triton_send_early";

// For one execution, which must be given `id` as its launch id.
class Mailbox {
 public:
  // passes/early_results.py sends no more.
  static constexpr size_t kWords = 512;

  static std::shared_ptr<Mailbox> Open();
  ~Mailbox();

  // Copies each buffer to the next whole words, in the order of `stream` unless that is null.
  void Send(const std::vector<Buffer>& buffers, const cuda::Stream* stream);
  // For when the execution has ended, in whatever way.
  void Close();
  // Waits for the words. Gives none if the box is closed first, or if the device has failed.
  std::vector<int64_t> Receive();

  const int id;

 private:
  struct Slot;
  explicit Mailbox(int id) : id(id) {}

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_closed_ = false;
  // Null until something is sent.
  Slot* slot_ = nullptr;
  size_t length_ = 0;
};

// Each gives back its first operand, and sends the others to its execution's mailbox.
XLA_FFI_Error* SendFromGpu(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* SendFromHost(XLA_FFI_CallFrame* frame);

}  // namespace torch_xla_triton
