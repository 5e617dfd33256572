#include "csrc/ffi/mailbox.h"

#include <climits>
#include <cstring>
#include <map>

#include "csrc/ffi/kernel_call.h"

namespace torch_xla_triton {

// Memory that the GPU can copy to while the host goes on. It is slow to allocate, so it is reused.
struct Mailbox::Slot {
  static Slot* Take(cuda::Context context);
  void GiveBack();

  // Null on the host back end, and so is `arrived`.
  cuda::Context context;
  int64_t* words = nullptr;
  cuda::Event arrived = nullptr;

 private:
  // No more than there have been executions under way at once.
  static inline auto& spare = *new std::multimap<cuda::Context, Slot*>;
};

namespace {

struct Post {
  std::mutex mutex;
  std::map<int64_t, std::weak_ptr<Mailbox>> boxes;
  int last_id = 0;
};

// Never destroyed: a graph may still run while the process exits.
Post& post = *new Post;

constexpr unsigned kWithoutTiming = 2;

size_t WordsFor(size_t bytes) { return (bytes + sizeof(int64_t) - 1) / sizeof(int64_t); }

void Copy(void* destination, const Buffer& source, const cuda::Stream* stream) {
  if (stream) return CUDA_CALL(cuMemcpyAsync, destination, source.address, source.size, *stream);
  std::memcpy(destination, source.address, source.size);
}

std::shared_ptr<Mailbox> FindMailbox(int64_t id) {
  std::lock_guard lock(post.mutex);
  auto found = post.boxes.find(id);
  return found == post.boxes.end() ? nullptr : found->second.lock();
}

ffi::Error Send(const cuda::Stream* stream, ffi::RunId run, ffi::RemainingArgs operands,
                ffi::RemainingRets results) {
  try {
    std::optional<cuda::ScopedContext> scope;
    if (stream) scope.emplace(cuda::ContextOf(*stream));
    std::vector<Buffer> buffers = CollectBuffers(operands, results);
    if (auto box = FindMailbox(run.run_id))
      box->Send({buffers.begin() + 1, buffers.end() - 1}, stream);
    Copy(buffers.back().address, buffers.front(), stream);
    return ffi::Error::Success();
  } catch (const std::exception& failure) {
    return ffi::Error::Internal(std::string("Sending a result early failed: ") + failure.what());
  }
}

}  // namespace

Mailbox::Slot* Mailbox::Slot::Take(cuda::Context context) {
  {
    std::lock_guard lock(post.mutex);
    if (auto found = spare.extract(context)) return found.mapped();
  }
  if (!context) return new Slot{context, new int64_t[kWords]};
  auto slot = std::make_unique<Slot>(Slot{context});
  CUDA_CALL(cuMemHostAlloc, reinterpret_cast<void**>(&slot->words), kWords * sizeof(int64_t), 0);
  CUDA_CALL(cuEventCreate, &slot->arrived, kWithoutTiming);
  return slot.release();
}

void Mailbox::Slot::GiveBack() {
  std::lock_guard lock(post.mutex);
  spare.emplace(context, this);
}

std::shared_ptr<Mailbox> Mailbox::Open() {
  std::lock_guard lock(post.mutex);
  // A launch id of zero means none.
  post.last_id = post.last_id % INT_MAX + 1;
  std::shared_ptr<Mailbox> box(new Mailbox(post.last_id));
  post.boxes[box->id] = box;
  return box;
}

Mailbox::~Mailbox() {
  if (slot_) slot_->GiveBack();
  std::lock_guard lock(post.mutex);
  post.boxes.erase(id);
}

void Mailbox::Send(const std::vector<Buffer>& buffers, const cuda::Stream* stream) {
  Slot* slot = Slot::Take(stream ? cuda::ContextOf(*stream) : nullptr);
  size_t length = 0;
  for (const Buffer& buffer : buffers) {
    if (length + WordsFor(buffer.size) > kWords) throw std::invalid_argument("it is too large");
    Copy(slot->words + length, buffer, stream);
    length += WordsFor(buffer.size);
  }
  if (stream) CUDA_CALL(cuEventRecord, slot->arrived, *stream);
  std::lock_guard lock(mutex_);
  slot_ = slot;
  length_ = length;
  changed_.notify_all();
}

void Mailbox::Close() {
  std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

std::vector<int64_t> Mailbox::Receive() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return slot_ || is_closed_; });
  if (is_closed_) return {};
  lock.unlock();
  if (slot_->arrived && cuda::GetDriver().cuEventSynchronize(slot_->arrived) != 0) return {};
  return {slot_->words, slot_->words + length_};
}

XLA_FFI_Error* SendFromGpu(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::PlatformStream<cuda::Stream>>()
          .Ctx<ffi::RunId>()
          .RemainingArgs()
          .RemainingRets()
          .To([](cuda::Stream stream, ffi::RunId run, ffi::RemainingArgs operands,
                 ffi::RemainingRets results) { return Send(&stream, run, operands, results); })
          .release();
  return handler->Call(frame);
}

XLA_FFI_Error* SendFromHost(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::RunId>()
          .RemainingArgs()
          .RemainingRets()
          .To([](ffi::RunId run, ffi::RemainingArgs operands, ffi::RemainingRets results) {
            return Send(nullptr, run, operands, results);
          })
          .release();
  return handler->Call(frame);
}

}  // namespace torch_xla_triton
