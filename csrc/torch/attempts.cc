#include "csrc/torch/attempts.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/lazy/core/ir_builder.h>
#include <torch/csrc/lazy/core/metrics.h>

#include <chrono>
#include <future>
#include <map>

#include "csrc/torch/boundaries.h"
#include "csrc/torch/cuts.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/graph_hash.h"
#include "csrc/torch/node_facts.h"
#include "csrc/torch/positions.h"
#include "csrc/torch/required_imports.h"
#include "csrc/torch/split.h"
#include "csrc/torch/traces.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

using Buffers = std::vector<torch::lazy::BackendDataPtr>;
using Computation = std::weak_ptr<void>;

SetExecutionRequest* set_execution_request = nullptr;

struct KnownGraph {
  QuickCheck quick_check;
  // Whether its last execution was waited for at once.
  bool was_awaited = false;
};

// For each graph that has run and that torch_xla still keeps. Used under the lock of exclusive.h.
auto& known_graphs = *new std::map<Computation, KnownGraph, std::owner_less<>>;
// The last graph that was started, and when its caller went on.
auto& last_start = *new std::pair<Computation, std::chrono::steady_clock::time_point>;
// A wait counts as one for that graph if it comes sooner than this.
std::chrono::duration<double> prompt_wait{0};

// torch_xla's class leaves the base class's field empty, and has one of its own.
Computation ComputationOf(const Executor::Async& async) {
  struct XlaAsync : Executor::Async {
    std::shared_ptr<void> computation;
  };
  return static_cast<const XlaAsync&>(async).computation;
}

void KeepQuickCheck(const Computation& computation, QuickCheck check) {
  if (!check || !known_graphs.emplace(computation, KnownGraph{std::move(check)}).second) return;
  for (auto entry = known_graphs.begin(); entry != known_graphs.end();)
    entry = entry->first.expired() ? known_graphs.erase(entry) : std::next(entry);
}

// A graph that has run before is mostly admitted here, with no wait for the thread that runs it.
// Under SPMD, that thread still has to check the arguments' shards.
Reservation AdmitAtOnce(const Executor::Async& async, const std::vector<int64_t>& kept) {
  auto found = known_graphs.find(ComputationOf(async));
  if (found == known_graphs.end() || IsSpmd(async.device)) return nullptr;
  return found->second.quick_check(kept);
}

// A guess, from the graph's last execution.
bool WillBeAwaited(const Computation& computation) {
  auto found = known_graphs.find(computation);
  return found != known_graphs.end() && std::exchange(found->second.was_awaited, false);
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
  bool is_awaited = Attempt::current, is_queued_here = false;
  if (is_awaited) {
    Attempt::current->admission = admission->get_future();
    Attempt::current->computation = ComputationOf(*async);
    request->reservation = AdmitAtOnce(*async, request->kept);
    if (request->reservation) admission->set_value(nullptr);
    is_queued_here = WillBeAwaited(ComputationOf(*async)) && request->reservation;
  }
  std::function<void()> queue = wait->Completer([=, work = std::move(work)] {
    bool is_admitted = bool(request->reservation);
    request->on_admission = [&](QuickCheck check) {
      if (!std::exchange(is_admitted, true)) admission->set_value(std::move(check));
    };
    set_execution_request(request.get());
    auto clear = c10::make_scope_exit([] { set_execution_request(nullptr); });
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
  if (!is_queued_here) return queue;
  TORCH_LAZY_COUNTER("TritonGraphsQueuedByCaller", 1);
  WithoutGil queueing;
  queue();
  return [] {};
}

// torch_xla asks for this with each result of a graph, and PyTorch's method builds a stream for it.
std::string NameOfDevice(const torch::lazy::BackendDevice* device) {
  return device->type_->toString() + std::to_string(device->ordinal());
}

std::string MessageOf(const std::exception& failure) {
  if (auto* ours = dynamic_cast<const c10::Error*>(&failure)) return ours->msg();
  auto* pythons = dynamic_cast<const pybind11::error_already_set*>(&failure);
  if (!pythons) return failure.what();
  pybind11::gil_scoped_acquire gil;
  return pybind11::str(pythons->value());
}

}  // namespace

void InstallAttempts(const std::string& torch_xla, const std::string& libtorch,
                     SetExecutionRequest* set_request) {
  set_execution_request = set_request;
  const std::string prefix = "_ZN5torch4lazy17LazyGraphExecutor";
  ReplaceRequiredImport(
      torch_xla,
      prefix + "18DeviceContextArena14RegisterTensorESt10shared_ptrINS0_10LazyTensor4DataEE",
      Register);
  ReplaceRequiredImport(torch_xla,
                        prefix + "18DeviceContextArena16UnregisterTensorEPNS0_10LazyTensor4DataE",
                        Unregister);
  ReplaceRequiredImport(torch_xla,
                        prefix +
                            "18DeviceContextArena20ForAllDeviceContextsERKSt8functionIFvPNS2_"
                            "13DeviceContextEEEPKNS0_13BackendDeviceE",
                        ForAllDeviceContexts);
  ReplaceRequiredImport(
      torch_xla,
      prefix + "12RunPostOrderERKSt6vectorINS0_5ValueESaIS3_EEPNS1_20SyncTensorCollectionE",
      RunPostOrder);
  ReplaceRequiredImport(torch_xla,
                        prefix +
                            "5AsyncC2EPNS1_20SyncTensorCollectionESt6vectorISt10shared_ptrINS0_"
                            "11BackendDataEESaIS8_EESA_S6_INS1_17CachedComputationEE",
                        ConstructAsync);
  ReplaceRequiredImport(torch_xla, "_ZN5torch4lazy9MultiWait9CompleterESt8functionIFvvEE",
                        Completer);
  for (const std::string& path : {torch_xla, libtorch})
    ReplaceRequiredImport(path, "_ZNK5torch4lazy13BackendDevice8toStringB5cxx11Ev", NameOfDevice);
  ReplaceRequiredImport(
      libtorch, "_ZN2at17functionalization21FunctionalStorageImpl13apply_updatesEv", ApplyUpdates);
}

void AllowQueueingInCaller(double within_seconds) {
  prompt_wait = std::chrono::duration<double>(within_seconds);
  for (auto& entry : known_graphs) entry.second.was_awaited = false;
}

void NoteWait() {
  Exclusive exclusive;
  if (std::chrono::steady_clock::now() - last_start.second >= prompt_wait) return;
  if (auto found = known_graphs.find(last_start.first); found != known_graphs.end())
    found->second.was_awaited = true;
}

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

torch::lazy::Value BlankReport() {
  return torch::lazy::getIrBuilder()->MakeScalar(0x5EC7C4EC, at::kInt);
}

std::optional<std::string> Try(States states, const std::function<void()>& start,
                               std::optional<EndingHolders> of_part) {
  Attempt attempt(std::move(states), std::move(of_part));
  NoteGraph();
  NoteUnrepeatable();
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
  last_start = {attempt.computation, std::chrono::steady_clock::now()};
  if (failure) std::rethrow_exception(failure);
  return std::nullopt;
}

std::optional<std::string> TryRecorded(std::vector<int64_t> kept,
                                       const std::function<void()>& start) {
  kept_parameters = std::move(kept);
  return Try({}, start);
}

}  // namespace torch_xla_triton::tensors
