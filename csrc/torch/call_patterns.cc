#include "csrc/torch/call_patterns.h"

#include <c10/util/flat_hash_map.h>

#include <numeric>

#include "csrc/torch/node_facts.h"
#include "csrc/torch/patterns.h"

namespace torch_xla_triton::tensors {
namespace {

namespace py = pybind11;

struct CallPattern {
  py::object operation;
  // Its callback drops the pattern, which would keep the computation's HLO alive.
  py::weakref computation;
  NodePattern node;
  std::vector<ValuePattern> results;
  // 0, 1, 2 and so on.
  std::vector<uint32_t> operands;
  torch::lazy::BackendDevice device;
};

// By the computation. Never destroyed, since it holds objects of Python's.
auto& call_patterns = *new ska::flat_hash_map<PyObject*, std::shared_ptr<CallPattern>>;

void ForgetCall(PyObject* computation) {
  auto found = call_patterns.find(computation);
  if (found == call_patterns.end()) return;
  // The table has to be whole again before any destructor runs.
  std::shared_ptr<CallPattern> last_holder = std::move(found->second);
  call_patterns.erase(found);
}

}  // namespace

std::optional<std::vector<Tensor>> RepeatCall(py::handle operation, py::handle computation,
                                              const std::vector<Tensor>& operands) {
  auto found = call_patterns.find(computation.ptr());
  if (found == call_patterns.end() || !MayUsePatterns()) return std::nullopt;
  const std::shared_ptr<CallPattern> pattern = found->second;
  if (!pattern->operation.is(operation) || pattern->operands.size() != operands.size())
    return std::nullopt;
  std::vector<torch::lazy::Value> values;
  values.reserve(operands.size());
  for (const Tensor& operand : operands) {
    XlaValue* value = WholeValue(operand);
    // The results are on the first operand's device.
    if (!value || (values.empty() && WholeState(*value).device != pattern->device))
      return std::nullopt;
    const torch::lazy::Value* node = NodeOf(*value);
    if (!node) return std::nullopt;
    values.push_back(*node);
  }
  torch::lazy::NodePtr node = pattern->node.Copy(values, pattern->operands, ++nodes_traced);
  std::vector<Tensor> results;
  results.reserve(pattern->results.size());
  for (const ValuePattern& result : pattern->results)
    results.push_back(result.Copy({node, results.size()}));
  return results;
}

void NoteCall(py::handle operation, py::handle computation, const std::vector<Tensor>& results) {
  if (results.empty() || !MayUsePatterns() || call_patterns.count(computation.ptr())) return;
  const Node* original = nullptr;
  std::vector<ValuePattern> value_patterns;
  for (const Tensor& result : results) {
    const XlaValue* value = WholeValue(result);
    if (!value || !ValuePattern::CanBeMadeOf(*value)) return;
    const torch::lazy::Value& output = WholeState(*value).ir_value;
    if (!original) original = output.node.get();
    if (output.node.get() != original || output.index != value_patterns.size()) return;
    value_patterns.emplace_back(*value);
  }
  const LazyState& first = *LazyStateOf(results[0]);
  const torch::lazy::NodePtr& node = first.ir_value.node;
  if (!IsCall(*node) || !NodePattern::CanBeMadeOf(node) || node.use_count() != long(results.size()))
    return;

  auto forget = [key = computation.ptr()](py::handle) { ForgetCall(key); };
  py::weakref reference(computation, py::cpp_function(forget));
  std::vector<torch::lazy::Value> values;
  for (size_t i = 0; i < node->operands_.size(); ++i) values.push_back(ValueAt(*node, i));
  auto pattern = std::make_shared<CallPattern>(
      CallPattern{python::Share(operation), std::move(reference), NodePattern(node),
                  std::move(value_patterns), std::vector<uint32_t>(values.size()), first.device});
  std::iota(pattern->operands.begin(), pattern->operands.end(), 0);
  torch::lazy::NodePtr copy =
      pattern->node.Copy(values, pattern->operands, nodes_traced - AgeOf(*node));
  for (const Tensor& result : results) LazyStateOf(result)->ir_value.node = copy;
  pattern->node.Detach();
  call_patterns.emplace(computation.ptr(), std::move(pattern));
}

}  // namespace torch_xla_triton::tensors
