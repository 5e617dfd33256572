#include "csrc/cuda/timing.h"

#include <algorithm>
#include <vector>

namespace torch_xla_triton::cuda {
namespace {

constexpr float kBudgetMilliseconds = 20;
constexpr float kMinRuns = 5;
constexpr float kMaxRuns = 50;

class Timestamp {
 public:
  Timestamp() { CUDA_CALL(cuEventCreate, &event_, 0); }
  ~Timestamp() { GetDriver().cuEventDestroy(event_); }
  Timestamp(const Timestamp&) = delete;
  Timestamp& operator=(const Timestamp&) = delete;

  void Record(Stream stream) { CUDA_CALL(cuEventRecord, event_, stream); }

  float MillisecondsSince(const Timestamp& start) const {
    float elapsed;
    CUDA_CALL(cuEventElapsedTime, &elapsed, start.event_, event_);
    return elapsed;
  }

 private:
  Event event_;
};

}  // namespace

float MedianMilliseconds(Stream stream, const std::function<void()>& prepare,
                         const std::function<void()>& work) {
  auto median_of = [&](size_t runs) {
    std::vector<Timestamp> starts(runs), ends(runs);
    for (size_t run = 0; run < runs; ++run) {
      prepare();
      starts[run].Record(stream);
      work();
      ends[run].Record(stream);
    }
    CUDA_CALL(cuStreamSynchronize, stream);
    std::vector<float> times;
    for (size_t run = 0; run < runs; ++run) {
      times.push_back(ends[run].MillisecondsSince(starts[run]));
    }
    std::sort(times.begin(), times.end());
    return times[runs / 2];
  };
  float estimate = std::max(median_of(3), 1e-3f);
  return median_of(std::clamp(kBudgetMilliseconds / estimate, kMinRuns, kMaxRuns));
}

}  // namespace torch_xla_triton::cuda
