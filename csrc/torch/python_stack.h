// Where a thread's Python code is, to tell whether it has since gone round a loop.
#pragma once

#include <utility>
#include <vector>

namespace torch_xla_triton::tensors {

class PythonStack {
 public:
  // Takes the GIL. It keeps no frame alive.
  static PythonStack Current();

  enum Progress {
    kOnward,
    // It has jumped back.
    kLooped,
    // It has gone on to call the same function again, as in `step(); step()`.
    kCalledAgain,
  };
  // How control must have got here from `earlier`.
  Progress Since(const PythonStack& earlier) const;

 private:
  // Each call's code object, and the offset of its instruction. The outermost is first.
  std::vector<std::pair<const void*, int>> calls_;
};

}  // namespace torch_xla_triton::tensors
