#include "csrc/torch/executor.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/lazy/core/ir_builder.h>
#include <torch/csrc/lazy/core/metrics.h>

#include <future>
#include <map>

#include "csrc/linking/imports.h"
#include "csrc/torch/cuts.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/graph_hash.h"
#include "csrc/torch/modes.h"
#include "csrc/torch/node_facts.h"
#include "csrc/torch/ownership.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/value_labels.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

using Buffers = std::vector<torch::lazy::BackendDataPtr>;

constexpr char kNoValue[] =
    "An XLA tensor has no value: the graph that was to compute it failed while it ran, or it was "
    "left over from tracing a function. Drop the tensors and the exceptions of that earlier call.";

using Computation = std::weak_ptr<Executor::CachedComputation>;

ExecutorOptions& executor_options = *new ExecutorOptions;
// For each graph that has run and that torch_xla still keeps. Used under the lock of exclusive.h.
auto& quick_checks = *new std::map<Computation, QuickCheck, std::owner_less<>>;

void KeepQuickCheck(const Computation& computation, QuickCheck check) {
  if (!check || !quick_checks.emplace(computation, std::move(check)).second) return;
  for (auto entry = quick_checks.begin(); entry != quick_checks.end();)
    entry = entry->first.expired() ? quick_checks.erase(entry) : std::next(entry);
}

// A graph that has run before is mostly admitted here, with no wait for the thread that runs it.
// Under SPMD, that thread still has to check the arguments' shards.
Reservation AdmitAtOnce(const Executor::Async& async, const std::vector<int64_t>& kept) {
  auto found = quick_checks.find(async.cached_computation);
  if (found == quick_checks.end() || IsSpmd(async.device)) return nullptr;
  return found->second(kept);
}

// The states are pending.
bool MayHaveChecks(const States& states) {
  constexpr size_t kMaxKnown = 1 << 14;
  static auto& known = *new ska::flat_hash_map<uint64_t, bool>;
  if (known.size() == kMaxKnown) known.clear();
  auto [entry, is_new] = known.emplace(KeyOf(states), true);
  if (!is_new) return entry->second;
  PostOrder order;
  for (const auto& state : states) order.Add(state->ir_value.node);
  return entry->second = std::any_of(order.nodes.begin(), order.nodes.end(), [](const Node* node) {
           return CostOf(*node).may_have_checks;
         });
}

// passes/reports.py knows this number, and puts the graph's report in its place.
torch::lazy::Value BlankReport() {
  return torch::lazy::getIrBuilder()->MakeScalar(0x5EC7C4EC, at::kInt);
}

// One graph that this thread is about to start.
struct Attempt {
  Attempt(States chosen, std::optional<EndingHolders> of_part)
      : states(std::move(chosen)),
        of_part(std::move(of_part)),
        outer(std::exchange(current, this)) {
    before.reserve(states.size());
    for (const auto& state : states) before.push_back({state->ir_value, nullptr, 0});
    for (const auto& [device, pending] : PendingByDevice(states)) {
      if (MayHaveChecks(pending)) reports.Add(BlankReport(), device);
    }
  }
  ~Attempt() { current = outer; }

  // torch_xla replaces each pending node with an empty buffer before it compiles. This undoes that.
  void PutNodesBack() const {
    for (size_t i = 0; i < states.size(); ++i) {
      if (!before[i].node) continue;
      states[i]->ir_value = before[i].node;
      states[i]->handle = nullptr;
    }
  }

  static inline thread_local Attempt* current = nullptr;
  const States states;
  // Only for a part of a graph.
  const std::optional<EndingHolders> of_part;
  std::vector<Version> before;
  Spares reports;
  Attempt* const outer;
  bool has_traded_nodes = false;
  // Has no state until the graph is queued. Holds the error if it then did not start.
  std::future<QuickCheck> admission;
  Computation computation;
};

// What is known of the graph that this thread is preparing.
thread_local std::vector<int64_t> kept_parameters;
thread_local Executor::Async* queued = nullptr;

// The next four replace functions that torch_xla imports, in the order in which it calls them.

// Lists the live values. A sync computes those that it is shown.
void ForAllDeviceContexts(Arena* arena, const std::function<void(Arena::DeviceContext*)>& visit,
                          const torch::lazy::BackendDevice* device) {
  if (!Attempt::current) return arena->ForAllDeviceContexts(visit, device);
  Arena::DeviceContext shown;
  for (const auto& state : Attempt::current->states) {
    // The graph's results are in the order of these keys.
    int64_t key = Attempt::current->of_part ? shown.tensors_data.size() : state->unique_id;
    if (!device || state->device == *device) shown.tensors_data.emplace(key, state);
  }
  int64_t last = INT64_MAX;
  for (const Tensor& report : Attempt::current->reports.values) {
    auto state = LazyStateOf(report);
    if (!device || state->device == *device) shown.tensors_data.emplace(last--, state);
  }
  visit(&shown);
  // A sync waits for the last execution to be queued, but torch_xla takes the device from a value.
  if (device && shown.tensors_data.empty()) Executor::Get()->DeviceBarrier(*device);
}

// Orders a graph's nodes, before the collection's hash is looked up.
Executor::PostOrderData RunPostOrder(Executor* executor,
                                     const std::vector<torch::lazy::Value>& results,
                                     Executor::SyncTensorCollection* collection) {
  if (Attempt::current) Attempt::current->has_traded_nodes = true;
  PostOrder order;
  std::vector<PostOrder::Position> roots;
  for (const torch::lazy::Value& result : results) roots.push_back(order.Add(result.node));
  auto wait_until_last_is_queued = [&] { executor->Executor::TensorCollectionBarrier(collection); };
  Executor::PostOrderData graph = DescribeGraph(order, wait_until_last_is_queued);
  uint64_t wiring = HashOfWiring(order, graph.parameter_sequence, roots);
  collection->hash = torch::lazy::HashCombine(collection->hash, torch::lazy::Hash(wiring));
  if (!collection->config.force_ltc_data) return graph;

  // Until the last execution has been queued, it still refers to its results.
  wait_until_last_is_queued();
  NoteGraphSize(order.nodes.size());
  EndingHolders ending;
  if (const Attempt* attempt = Attempt::current) {
    if (attempt->of_part) ending = *attempt->of_part;
    States traded;
    for (size_t i = 0; i < attempt->states.size(); ++i) {
      ending.versions.push_back(&attempt->before[i]);
      const auto& state = attempt->states[i];
      if (!state->ir_value && !state->handle) traded.push_back(state);
    }
    for (const Version* version : VersionsBehind(traded)) ending.versions.push_back(version);
  }
  kept_parameters = StillReadable(std::move(order), graph.parameters_data, ending);
  return graph;
}

// Constructs an execution, whose parameters must have their buffers by now.
void ConstructAsync(Executor::Async* async, Executor::SyncTensorCollection* collection,
                    Buffers parameters, Buffers results,
                    Executor::ComputationCache::TypePtr computation) {
  // torch_xla would abort on either.
  for (const auto& parameter : parameters) {
    TORCH_CHECK(parameter->HasValue(), kNoValue);
    TORCH_CHECK(parameter->device() == collection->device,
                "Expected all tensors to be on the same device, but a graph on XLA's device ",
                collection->device.ordinal(),
                " uses a tensor on another, or one from before use_spmd().");
  }
  queued = new (async) Executor::Async(collection, std::move(parameters), std::move(results),
                                       std::move(computation));
}

// Wraps the work of that execution, which another thread then does.
std::function<void()> Completer(torch::lazy::MultiWait* wait, std::function<void()> work) {
  Executor::Async* async = std::exchange(queued, nullptr);
  if (!async) return wait->Completer(std::move(work));
  auto admission = std::make_shared<std::promise<QuickCheck>>();
  auto request = std::make_shared<ExecutionRequest>();
  request->kept = std::exchange(kept_parameters, {});
  bool is_awaited = Attempt::current;
  if (is_awaited) {
    Attempt::current->admission = admission->get_future();
    Attempt::current->computation = async->cached_computation;
    request->reservation = AdmitAtOnce(*async, request->kept);
    if (request->reservation) admission->set_value(nullptr);
  }
  return wait->Completer([=, work = std::move(work)] {
    bool is_admitted = bool(request->reservation);
    request->on_admission = [&](QuickCheck check) {
      if (!std::exchange(is_admitted, true)) admission->set_value(std::move(check));
    };
    executor_options.set_request(request.get());
    auto clear = c10::make_scope_exit([] { executor_options.set_request(nullptr); });
    try {
      work();
    } catch (const std::exception& failure) {
      if (is_admitted) throw;
      std::exception_ptr error = AsTorchsError(failure.what());
      // The device's next user gets this status, which must not repeat an error.
      for (auto& unlocker : async->unlocker) unlocker.SetStatus(is_awaited ? nullptr : error);
      if (!is_awaited) std::rethrow_exception(error);
      admission->set_exception(error);
    }
  });
}

// The state behind a wrapper or a bare value. Null for any other tensor.
std::shared_ptr<LazyState> StateOf(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.key_set().has(c10::DispatchKey::Functionalize)) return LazyStateOf(tensor);
  auto& wrapper = *static_cast<Wrapper*>(tensor.unsafeGetTensorImpl());
  wrapper.sync_();
  return LazyStateOf(wrapper.value_);
}

std::string MessageOf(const std::exception& failure) {
  if (auto* ours = dynamic_cast<const c10::Error*>(&failure)) return ours->msg();
  auto* pythons = dynamic_cast<const pybind11::error_already_set*>(&failure);
  if (!pythons) return failure.what();
  pybind11::gil_scoped_acquire gil;
  return pybind11::str(pythons->value());
}

// Gives the error of a graph that did not start.
std::optional<std::string> Try(States states, const std::function<void()>& start,
                               std::optional<EndingHolders> of_part = std::nullopt) {
  Attempt attempt(std::move(states), std::move(of_part));
  NoteGraph();
  ThisTracer()->runs_its_own = true;
  std::exception_ptr failure;
  try {
    KeepingSizes same_sizes(attempt.states);
    start();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  try {
    if (attempt.admission.valid()) {
      WithoutGil waiting;
      KeepQuickCheck(attempt.computation, attempt.admission.get());
    } else if (failure && attempt.has_traded_nodes) {
      std::rethrow_exception(failure);
    }
  } catch (const std::exception& refusal) {
    attempt.PutNodesBack();
    return MessageOf(refusal);
  }
  ForgetComputedWrites();
  if (failure) std::rethrow_exception(failure);
  return std::nullopt;
}

void RunOrRecover(States states, int64_t newest_read, const std::function<void()>& start,
                  std::optional<EndingHolders> of_part = std::nullopt) {
  std::optional<std::string> failure = Try(std::move(states), start, std::move(of_part));
  if (failure)
    std::rethrow_exception(AsTorchsError(*failure, executor_options.recover(newest_read)));
}

// An input's buffer says which value owns it, and so which result may reuse it. Any other tensor
// that puts the buffer into a graph would overwrite that.
class KeepingOwners {
 public:
  explicit KeepingOwners(const PostOrder& graph) {
    for (const Node* node : graph.nodes) {
      if (auto buffer = BufferOf(node)) owners_.emplace_back(buffer, buffer->info_);
    }
  }
  ~KeepingOwners() {
    for (auto& [buffer, owner] : owners_) buffer->SetInfo(std::move(owner));
  }

 private:
  using Owner = std::shared_ptr<torch::lazy::BackendData::Info>;
  std::vector<std::pair<torch::lazy::BackendDataPtr, Owner>> owners_;
};

// Gives `state` the start of `result`, which has a buffer. No sync computes a mere trimming.
void TakeResult(LazyState& state, at::IntArrayRef sizes, const Tensor& result) {
  const Wrapper* wrapper = Followed(result);
  const Tensor& value = wrapper ? wrapper->value() : result;
  state.handle = nullptr;
  state.ir_value = {};
  if (value.sizes() == sizes) {
    state.handle = BufferOf(*LazyStateOf(value));
  } else {
    MarkEdge(value, true);
    state.ir_value = LazyStateOf(FirstElements(value, sizes))->ir_value;
    SetAside(state);
  }
  WholeState(state).is_cloned = false;
  ++state.generation;
}

// False if the graph has to be compiled. See runtime/varying_parts.py.
bool RunUncompiled(const States& states, uint64_t key, bool may_pad, int64_t newest_read) {
  constexpr size_t kMaxCounted = 1 << 14;
  static auto& runs = *new ska::flat_hash_map<uint64_t, int>;
  if (runs.size() == kMaxCounted) runs.clear();
  PostOrder graph;
  for (const auto& state : states) graph.Add(state->ir_value.node);
  // The padded form's node is marked with the mode of this moment.
  if (NoteDeterminism(graph.nodes) == Determinism::kEverything)
    may_pad &= at::globalContext().deterministicAlgorithms();
  // The inputs have their buffers once the last execution has been queued.
  Executor::Get()->DeviceBarrier(states[0]->device);
  KeepingOwners same_owners(graph);

  Spares spares;
  for (const auto& state : states) spares.Add(state->ir_value, state->device);
  std::vector<Tensor> results = executor_options.run_varying(spares.values, runs[key]++, may_pad);
  if (results.size() != states.size()) return false;
  States padded;
  for (const Tensor& result : results) {
    if (auto state = StateOf(result); IsPending(*state)) padded.push_back(state);
  }
  if (!padded.empty()) {
    // If it does not fit, the true sizes still may.
    if (Try(padded, [&] { executor_options.sync(newest_read); }, EndingHolders())) return false;
    TORCH_LAZY_COUNTER("TritonPaddedGraphs", 1);
  }
  for (size_t i = 0; i < states.size(); ++i)
    TakeResult(*states[i], spares.values[i].sizes(), results[i]);
  ForgetComputedWrites();
  return true;
}

SplitGraph::Run Runner(int64_t newest_read, bool is_beside_padding) {
  return [=](States states, EndingHolders ending, SplitGraph::Kind kind) {
    const uint64_t key = KeyOf(states);
    const bool may_pad = is_beside_padding && kind == SplitGraph::kVarying;
    if (kind != SplitGraph::kStable && !WasCompiled(key) &&
        RunUncompiled(states, key, may_pad, newest_read)) {
      return;
    }
    auto start = [&] { executor_options.sync(newest_read); };
    RunOrRecover(std::move(states), newest_read, start, std::move(ending));
    NoteCompiled(key);
  };
}

// The states are pending, and on one device. A read waits until they have their buffers.
void RunWholeOrInParts(States states, Repeats repeats, int64_t newest_read) {
  KeepLabelsAcross([&] {
    if (RunInParts(states, repeats, RunnerOfParts(newest_read))) return;
    RunOrRecover(std::move(states), newest_read, [&] { executor_options.sync(newest_read); });
  });
}

}  // namespace

void InstallExecutor(ExecutorOptions options) {
  executor_options = std::move(options);
  auto replace = [](const std::string& path, const std::string& name, auto function) {
    TORCH_CHECK(ReplaceImport(path, name.c_str(), reinterpret_cast<void*>(function)),
                "torch_xla_triton needs the official builds of torch 2.9 and torch_xla 2.9.0, "
                "which ",
                path, " is not.");
  };
  const std::string &path = executor_options.torch_xla,
                    prefix = "_ZN5torch4lazy17LazyGraphExecutor";
  replace(path,
          prefix + "18DeviceContextArena14RegisterTensorESt10shared_ptrINS0_10LazyTensor4DataEE",
          Register);
  replace(path, prefix + "18DeviceContextArena16UnregisterTensorEPNS0_10LazyTensor4DataE",
          Unregister);
  replace(path,
          prefix +
              "18DeviceContextArena20ForAllDeviceContextsERKSt8functionIFvPNS2_"
              "13DeviceContextEEEPKNS0_13BackendDeviceE",
          ForAllDeviceContexts);
  replace(path,
          prefix + "12RunPostOrderERKSt6vectorINS0_5ValueESaIS3_EEPNS1_20SyncTensorCollectionE",
          RunPostOrder);
  replace(path,
          prefix +
              "5AsyncC2EPNS1_20SyncTensorCollectionESt6vectorISt10shared_ptrINS0_"
              "11BackendDataEESaIS8_EESA_S6_INS1_17CachedComputationEE",
          ConstructAsync);
  replace(path, "_ZN5torch4lazy9MultiWait9CompleterESt8functionIFvvEE", Completer);
  replace(executor_options.libtorch,
          "_ZN2at17functionalization21FunctionalStorageImpl13apply_updatesEv", ApplyUpdates);
}

Tensor ReportFor(const std::vector<Tensor>& results) {
  Exclusive exclusive;
  States states;
  for (const Tensor& result : results) states.push_back(StateOf(result));
  auto pending = PendingByDevice(states);
  if (pending.empty() || !MayHaveChecks(pending.begin()->second)) return {};
  Bare bare;
  Tensor report = at::empty({}, results[0].options().dtype(at::kInt));
  LazyState& state = *LazyStateOf(report);
  state.ir_value = BlankReport();
  state.handle = nullptr;
  return report;
}

void Sync(const std::function<void()>& start) {
  Exclusive exclusive;
  executor_options.forget_collectives();
  DropAllOldValues();
  States states = ForSync();
  auto pending = PendingByDevice(states);
  Repeats repeats = RepeatsFor(Occasion::kSync);
  NoteAllRun();
  bool is_split =
      pending.size() == 1 && RunInParts(pending.begin()->second, repeats, RunnerOfParts());
  if (is_split || HasEdges()) {
    // torch_xla would copy clones in the graph, which would then depend on their sizes. They can go
    // on sharing their buffers: see Note [Ownership].
    auto is_left_out = [&](const auto& state) {
      // What is still pending after the parts is the start of a padded buffer, and stays so.
      return IsPending(*state) ? is_split : WholeState(*state).is_cloned;
    };
    states.erase(std::remove_if(states.begin(), states.end(), is_left_out), states.end());
  }
  ForgetCounts();
  RunOrRecover(std::move(states), 0, start);
}

void RunPending(Occasion occasion) {
  WithoutGil waiting;
  executor_options.forget_collectives();
  ReleasePieces();
  DropAllOldValues();
  Repeats repeats = RepeatsFor(occasion);
  NoteAllRun();
  for (auto& [device, states] : PendingByDevice(ForSync()))
    RunWholeOrInParts(std::move(states), repeats, 0);
  ForgetCounts();
}

SplitGraph::Run RunnerOfParts(int64_t newest_read) { return Runner(newest_read, HasEdges()); }

void Compute(const std::vector<Tensor>& tensors) {
  Exclusive exclusive;
  WithoutGil waiting;
  std::map<torch::lazy::BackendDevice, States> wanted;
  ska::flat_hash_set<const LazyState*> listed;
  for (const Tensor& tensor : tensors) {
    auto state = StateOf(tensor);
    if (!state) continue;
    if (IsPending(*state)) {
      if (listed.insert(state.get()).second) wanted[state->device].push_back(state);
    } else if (auto buffer = BufferOf(*state)) {
      if (!buffer->HasValue()) Executor::Get()->DeviceBarrier(state->device);
      TORCH_CHECK(buffer->HasValue(), kNoValue);
      // torch_xla would read a clone through a graph, and put the sharding of that graph's result
      // on the node that the clone shares with its source, whose buffer would then not fit.
      if (!state->handle && IsSpmd(state->device)) {
        state->handle = std::move(buffer);
        WholeState(*state).is_cloned = false;
      }
    }
  }
  if (wanted.empty()) return;
  ReleasePieces(tensors);
  DropAllOldValues();
  for (auto& entry : wanted) {
    States states = std::move(entry.second);
    int64_t newest = 0;
    for (const auto& state : states) newest = std::max(newest, state->unique_id);
    Reading reading = ForRead(states, IsOfOpenStep);
    if (reading.is_costly) executor_options.forget_collectives();
    Repeats repeats = {SIZE_MAX, SIZE_MAX};
    if (reading.is_costly)
      repeats = RepeatsFor(reading.ends_step ? Occasion::kEndOfStep : Occasion::kRead);
    RunWholeOrInParts(std::move(reading.states), repeats, newest);
    SplitGraph::Trim(std::move(states), RunnerOfParts(newest));
  }
}

void RunRecorded(const std::vector<Tensor>& inputs, const std::vector<int64_t>& given_up,
                 const std::function<void()>& start) {
  Exclusive exclusive;
  Compute(inputs);
  if (auto state = given_up.empty() ? nullptr : StateOf(inputs.at(given_up[0]))) {
    // Until the last execution has been queued, it still refers to its results.
    WithoutGil waiting;
    Executor::Get()->DeviceBarrier(state->device);
  }
  DropAllOldValues();
  kept_parameters = StillReadable(inputs, given_up);
  if (auto failure = Try({}, start)) std::rethrow_exception(AsTorchsError(*failure));
}

}  // namespace torch_xla_triton::tensors
