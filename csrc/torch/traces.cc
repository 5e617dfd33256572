#include "csrc/torch/traces.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/flat_hash_map.h>

#include "csrc/torch/node_facts.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/required_imports.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

using torch::lazy::BackendDataPtr;
using torch::lazy::BackendDevice;
using torch::lazy::Value;

constexpr size_t kMaxSteps = 64;

thread_local Tracing* innermost_tracing = nullptr;

// `BufferOfTensor`, `BufferOfScalar` and `NodeOfScalar` stand in for the methods with which
// torch_xla asks its cache of numbers.

BackendDataPtr BufferOfTensor(Executor* executor, const Tensor& value,
                              const BackendDevice& device) {
  BackendDataPtr buffer = executor->GetDeviceData(value, device);
  for (Tracing* tracing = innermost_tracing; tracing; tracing = tracing->outer) {
    Bare bare;
    tracing->numbers.push_back({value.clone(), buffer});
  }
  return buffer;
}

void NoteNumber(const at::Scalar& number, at::ScalarType type, const BackendDevice& device,
                const BackendDataPtr& buffer) {
  Bare bare;
  Tensor value = at::scalar_tensor(number, type == at::kBFloat16 ? at::kFloat : type).to(type);
  // The cache gives the same buffer only for the same bytes.
  if (BufferOfTensor(Executor::Get(), value, device) != buffer) NoteUnrepeatable();
}

BackendDataPtr BufferOfScalar(Executor* executor, const at::Scalar& number, at::ScalarType type,
                              const BackendDevice& device) {
  BackendDataPtr buffer = executor->GetDeviceData(number, type, device);
  if (innermost_tracing) NoteNumber(number, type, device, buffer);
  return buffer;
}

Value NodeOfScalar(Executor* executor, const at::Scalar& number, const BackendDevice& device) {
  Value value = executor->Executor::GetIrValueForScalarFromCodegen(number, device);
  if (innermost_tracing && IsInput(*value.node))
    NoteNumber(number, number.type(), device, BufferOf(value.node.get()));
  return value;
}

}  // namespace

void NoteUnrepeatable() {
  for (Tracing* tracing = innermost_tracing; tracing; tracing = tracing->outer)
    tracing->is_repeatable = false;
}

Tracing::Tracing()
    : outer(std::exchange(innermost_tracing, this)), nodes_before(nodes_traced), began(Now()) {}

Tracing::~Tracing() { innermost_tracing = outer; }

void Tracing::WatchNumbers(const std::string& path) {
  auto replace = [&](const std::string& method, auto function) {
    std::string name = "_ZN5torch4lazy17LazyGraphExecutor" + method + "RKNS0_13BackendDeviceE";
    ReplaceRequiredImport(path, name, function);
  };
  replace("13GetDeviceDataERKN2at6TensorE", BufferOfTensor);
  replace("13GetDeviceDataERKN3c106ScalarENS2_10ScalarTypeE", BufferOfScalar);
  replace("30GetIrValueForScalarFromCodegenERKN3c106ScalarE", NodeOfScalar);
}

// Each step gives false if the call cannot be repeated.
class Trace::Taker {
 public:
  Taker(const Tracing& tracing, const Operands& operands)
      : tracing_(tracing), operands_(operands) {}

  std::shared_ptr<const Trace> Take(const Results& results) {
    trace_->result_count_ = results.size();
    trace_->node_count_ = nodes_traced - tracing_.nodes_before;
    trace_->value_count_ = operands_.size();
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined() && !AddResult(results[i], i)) return nullptr;
    }
    if (states_.empty() || !AreNodesOurs()) return nullptr;
    trace_->device_ = states_[0]->device;
    for (const LazyState* state : states_) {
      if (state->device != trace_->device_) return nullptr;
    }

    std::vector<Value> copies = trace_->AddNodes(operands_, tracing_.nodes_before);
    for (const Result& result : trace_->results_) {
      if (copies[result.value].hash() != StateOf(result).ir_value.hash()) return nullptr;
    }
    for (const Result& result : trace_->results_) StateOf(result).ir_value = copies[result.value];
    for (Step& step : trace_->steps_) step.pattern.Detach();
    SortResults();
    return trace_;
  }

 private:
  struct Seen {
    uint32_t first_value;
    long references;
  };

  LazyState& StateOf(const Result& result) const {
    return *states_[&result - trace_->results_.data()];
  }

  bool AddResult(const Tensor& result, size_t position) {
    const Wrapper* wrapper = Followed(result);
    const View* view = wrapper ? ViewOf(*wrapper) : nullptr;
    if (wrapper) {
      bool is_alone = wrapper->storage_.use_count() == 1 && !StorageOf(*wrapper).generation_ &&
                      wrapper->is_up_to_date() &&
                      StorageOf(*wrapper).base_.is_same(wrapper->value_);
      if (!is_alone || !IsLikeBase(view) || result.requires_grad()) return false;
    }
    const Tensor& bare = wrapper ? wrapper->value_ : result;
    const XlaValue* value = WholeValue(bare);
    if (!value || !ValuePattern::CanBeMadeOf(*value)) return false;
    // As in inference mode, or for a pending conjugation.
    if (wrapper && wrapper->key_set() != bare.key_set().add(c10::DispatchKey::Functionalize))
      return false;
    LazyState& state = WholeState(*value);
    if (state.unique_id <= tracing_.began || std::count(states_.begin(), states_.end(), &state))
      return false;
    std::optional<uint32_t> place = Add(state.ir_value, 0);
    if (!place) return false;
    states_.push_back(&state);
    trace_->results_.push_back({position, *place, ValuePattern(*value), bool(wrapper),
                                view ? view->geometry : Tensor(),
                                view ? view->unknown_since : nullptr});
    return true;
  }

  // Gives the value's place among all values.
  std::optional<uint32_t> Add(const Value& value, size_t depth) {
    auto is_it = [&](const Value& each) {
      return each.node == value.node && each.index == value.index;
    };
    if (auto found = std::find_if(operands_.begin(), operands_.end(), is_it);
        found != operands_.end()) {
      return found - operands_.begin();
    }
    if (auto found = seen_.find(value.node.get()); found != seen_.end()) {
      ++found->second.references;
      return found->second.first_value + value.index;
    }
    const Node& node = *value.node;
    if (depth + seen_.size() >= kMaxSteps || !NodePattern::CanBeMadeOf(value.node)) return {};
    Step step{NodePattern(value.node), {}, 0, {}};
    if (IsInput(node)) {
      for (const CachedNumber& number : tracing_.numbers) {
        if (number.buffer == BufferOf(&node)) step.cached_number = number.value;
      }
      if (!step.cached_number.defined()) return {};
    } else if (!IsLeaf(node)) {
      if (AgeOf(node) >= trace_->node_count_) return {};
      step.number = trace_->node_count_ - AgeOf(node);
    }
    for (size_t i = 0; i < node.operands_.size(); ++i) {
      std::optional<uint32_t> operand = Add(ValueAt(node, i), depth + 1);
      if (!operand) return {};
      step.operands.push_back(*operand);
    }
    uint32_t first = trace_->value_count_;
    trace_->value_count_ += node.num_outputs();
    trace_->steps_.push_back(std::move(step));
    seen_[&node] = {first, 1};
    return first + value.index;
  }

  bool AreNodesOurs() const {
    return std::all_of(trace_->steps_.begin(), trace_->steps_.end(), [&](const Step& step) {
      return step.pattern.holders() == seen_.at(&step.pattern.node()).references;
    });
  }

  void SortResults() {
    std::vector<int64_t> ids(trace_->result_count_);
    for (const Result& result : trace_->results_) ids[result.position] = StateOf(result).unique_id;
    std::vector<const Result*> order;
    for (const Result& result : trace_->results_) order.push_back(&result);
    std::sort(order.begin(), order.end(), [&](auto* first, auto* second) {
      return ids[first->position] < ids[second->position];
    });
    std::vector<Result> sorted;
    for (const Result* result : order) sorted.push_back(*result);
    trace_->results_ = std::move(sorted);
  }

  const Tracing& tracing_;
  const Operands& operands_;
  const std::shared_ptr<Trace> trace_ = std::make_shared<Trace>();
  ska::flat_hash_map<const Node*, Seen> seen_;
  // Of each of the trace's results.
  std::vector<LazyState*> states_;
};

std::shared_ptr<const Trace> Trace::Take(const Tracing& tracing, const Operands& operands,
                                         const Results& results) {
  return tracing.is_repeatable ? Taker(tracing, operands).Take(results) : nullptr;
}

std::vector<Value> Trace::AddNodes(const Operands& operands, uint64_t nodes_before) const {
  std::vector<Value> values;
  values.reserve(value_count_);
  values.assign(operands.begin(), operands.end());
  for (const Step& step : steps_) {
    torch::lazy::NodePtr node;
    if (step.cached_number.defined()) {
      Bare bare;
      // The cache decides which numbers are one parameter of the graph, so it is asked each time.
      BackendDataPtr buffer = BufferOfTensor(Executor::Get(), step.cached_number, device_);
      if (!buffer->info()) buffer->SetInfo(std::make_shared<Executor::DeviceDataInfo>(-1, true));
      node = step.pattern.CopyInput(std::move(buffer));
    } else {
      node = step.pattern.Copy(values, step.operands, nodes_before + step.number);
    }
    const size_t last = node->num_outputs() - 1;
    for (size_t output = 0; output < last; ++output) values.emplace_back(node, output);
    values.emplace_back(std::move(node), last);
  }
  return values;
}

Results Trace::Repeat(const Operands& operands) const {
  std::vector<Value> values = AddNodes(operands, nodes_traced.fetch_add(node_count_));
  Results results(result_count_);
  for (const Result& result : results_) {
    Tensor value = result.pattern.Copy(values[result.value]);
    results[result.position] =
        result.is_wrapped ? Wrapped(value, result.layout, result.unknown_since) : std::move(value);
  }
  return results;
}

}  // namespace torch_xla_triton::tensors
