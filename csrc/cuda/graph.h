// A CUDA graph of kernels that run one after another. Its context must be current for every call.
#pragma once

#include <vector>

#include "csrc/cuda/kernel.h"

namespace torch_xla_triton::cuda {

class Graph {
 public:
  Graph();
  // Launches that are under way still finish.
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void Append(const Configuration& launch, void** parameters);
  void Instantiate();

  // Takes effect from the next Launch.
  void Update(size_t position, const Configuration& launch, void** parameters);
  void Launch(Stream stream);

 private:
  GraphHandle graph_ = nullptr;
  GraphExecutable executable_ = nullptr;
  std::vector<GraphNode> nodes_;
};

}  // namespace torch_xla_triton::cuda
