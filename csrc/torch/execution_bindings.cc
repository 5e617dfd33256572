#include "csrc/torch/execution_bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "csrc/torch/attempts.h"
#include "csrc/torch/cpu_trips.h"
#include "csrc/torch/cut_limits.h"
#include "csrc/torch/edges.h"
#include "csrc/torch/exclusive.h"
#include "csrc/torch/executor.h"
#include "csrc/torch/history.h"
#include "csrc/torch/lazy_graph.h"
#include "csrc/torch/pending.h"

namespace torch_xla_triton::python {
namespace {

tensors::States StatesOf(py::handle objects) {
  tensors::States states;
  for (py::handle object : objects) {
    if (auto state = tensors::LazyStateOf(ValueOf(object))) states.push_back(std::move(state));
  }
  return states;
}

void CallWithGil(py::handle function, py::object* result = nullptr) {
  py::gil_scoped_acquire gil;
  py::object value = Call(function);
  if (result) *result = std::move(value);
}

py::list TakeWritesAsTuples() {
  py::list writes;
  for (const tensors::WrittenStorage& write : tensors::TakeWrites()) {
    py::list versions;
    for (const auto& [time, value] : write.versions)
      versions.append(py::make_tuple(time, Wrap(value)));
    writes.append(py::make_tuple(Wrap(write.base), versions, write.starts_plain));
  }
  return writes;
}

void BindCuts(py::module_& module) {
  using namespace tensors;
  module.def("install_boundaries",
             [](std::function<bool()> may_run, std::function<void()> on_next_round) {
               InstallBoundaries({may_run, on_next_round});
             });
  DefineLocked(module, "before_backward", BeforeBackward);
  DefineLocked(module, "after_backward", [](py::handle loss) { AfterBackward(Unpack(loss)); });
  DefineLocked(module, "note_update", NoteUpdate);
  DefineLocked(module, "mark_edge",
               [](py::handle value, bool is_result) { MarkEdge(ValueOf(value), is_result); });
  module.def("note_count", NoteCount);
  DefineLocked(module, "forget_variation", ForgetVariation);
  py::class_<CutLimits>(module, "CutLimits")
      .def_readwrite("pending_nodes", &CutLimits::pending_nodes)
      .def_readwrite("pending_bytes", &CutLimits::pending_bytes)
      .def_readwrite("pending_loop_size", &CutLimits::pending_loop_size)
      .def_readwrite("loop_rounds", &CutLimits::loop_rounds)
      .def_readwrite("loop_size", &CutLimits::loop_size)
      .def_readwrite("part_size", &CutLimits::part_size)
      .def_readwrite("longest_part", &CutLimits::longest_part)
      .def_readwrite("compiled_sizes", &CutLimits::compiled_sizes);
  module.attr("cut_limits") = py::cast(&cut_limits, py::return_value_policy::reference);
}

}  // namespace

void BindExecution(py::module_& module) {
  using namespace tensors;
  module.def(
      "install_executor",
      [](std::string torch_xla, std::string libtorch, uintptr_t set_request,
         std::function<void(bool)> sync, std::function<void()> forget_collectives,
         std::function<std::string(int64_t)> recover, py::object run_varying) {
        // The executor outlives the interpreter, so it never lets go of the function.
        auto varying = [run = run_varying.release()](const std::vector<Tensor>& values, int runs,
                                                     bool may_pad) {
          py::gil_scoped_acquire gil;
          py::list given;
          for (const Tensor& value : values) given.append(Wrap(value));
          return UnpackAll(run(given, runs, may_pad));
        };
        InstallExecutor({torch_xla, libtorch, reinterpret_cast<SetExecutionRequest*>(set_request),
                         sync, forget_collectives, recover, varying});
      });
  // A graph's old inputs are freed as it starts. On the host back end that waits for its kernels,
  // which need the GIL.
  module.attr("sync") = Builtin<1>("sync", [](py::handle start) {
    {
      WithoutGil freeing;
      Sync([&] { CallWithGil(start); });
    }
    return py::none();
  });
  module.attr("compute") = Builtin<1>("compute", [](py::handle tensors) {
    Compute(UnpackAll(tensors));
    return py::none();
  });
  module.attr("run_recorded") =
      Builtin<3>("run_recorded", [](py::handle inputs, py::handle given_up, py::handle start) {
        py::object results;
        auto tensors = UnpackAll(inputs);
        auto positions = given_up.cast<std::vector<int64_t>>();
        {
          WithoutGil freeing;
          RunRecorded(tensors, positions, [&] { CallWithGil(start, &results); });
        }
        return results;
      });

  DefineLocked(module, "allow_queueing_in_caller", AllowQueueingInCaller);
  module.attr("note_wait") = Builtin<0>("note_wait", [] {
    NoteWait();
    return py::none();
  });

  module.def("now", Now);
  module.def("last_settled", LastSettled);
  module.def("start_of_forward", [](py::handle result) { return StartOfForward(Unpack(result)); });
  DefineLocked(module, "take_writes", TakeWritesAsTuples);
  DefineLocked(module, "set_pending_aside", SetPendingAside);
  DefineLocked(module, "is_set_aside", [](py::handle tensor) {
    const Wrapper* wrapper = Followed(Unpack(tensor));
    auto state = wrapper ? LazyStateOf(StorageOf(*wrapper).base_) : nullptr;
    return state && IsPending(*state) && IsSetAside(*state);
  });
  DefineLocked(module, "depends_on", [](py::handle results, py::handle others) {
    return DependsOn(StatesOf(results), StatesOf(others));
  });

  BindCuts(module);
  module.def("watch_cpu_trips", WatchCpuTrips);

  module.def("acquire_lock", Exclusive::Acquire);
  module.def("release_lock", Exclusive::Release);
  module.def("guard_operators", GuardOperators);
  module.def("guard_function", GuardFunction);
  module.def("refuse_operators", RefuseOperators);
  module.def("stop_other_threads", StopOtherThreads);
}

}  // namespace torch_xla_triton::python
