#include "csrc/cuda/graph.h"

namespace torch_xla_triton::cuda {
namespace {

KernelNodeParameters AsNode(const Configuration& launch, void** parameters) {
  auto [x, y, z] = launch.blocks;
  return {launch.function, {x, y, z}, {launch.threads, 1, 1}, launch.shared_bytes, parameters, {}};
}

}  // namespace

Graph::Graph() { CUDA_CALL(cuGraphCreate, &graph_, 0); }

Graph::~Graph() {
  if (executable_) GetDriver().cuGraphExecDestroy(executable_);
  GetDriver().cuGraphDestroy(graph_);
}

void Graph::Append(const Configuration& launch, void** parameters) {
  KernelNodeParameters description = AsNode(launch, parameters);
  const GraphNode* previous = nodes_.empty() ? nullptr : &nodes_.back();
  GraphNode node;
  CUDA_CALL(cuGraphAddKernelNode, &node, graph_, previous, previous ? 1 : 0, &description);
  for (const LaunchAttribute& attribute : launch.attributes) {
    CUDA_CALL(cuGraphKernelNodeSetAttribute, node, attribute.id, attribute.value);
  }
  nodes_.push_back(node);
}

void Graph::Instantiate() { CUDA_CALL(cuGraphInstantiateWithFlags, &executable_, graph_, 0); }

void Graph::Update(size_t position, const Configuration& launch, void** parameters) {
  KernelNodeParameters description = AsNode(launch, parameters);
  CUDA_CALL(cuGraphExecKernelNodeSetParams, executable_, nodes_.at(position), &description);
}

void Graph::Launch(Stream stream) { CUDA_CALL(cuGraphLaunch, executable_, stream); }

}  // namespace torch_xla_triton::cuda
