// torch_xla_triton._C. The same library is the PJRT plugin that torch_xla loads.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "csrc/cuda/devices.h"
#include "csrc/cuda/kernel.h"
#include "csrc/ffi/batch.h"
#include "csrc/ffi/gpu_batch_handler.h"
#include "csrc/ffi/gpu_handlers.h"
#include "csrc/ffi/gpu_launch.h"
#include "csrc/ffi/host_handler.h"
#include "csrc/ffi/kernel_call.h"
#include "csrc/ffi/legacy_handler.h"
#include "csrc/ffi/mailbox.h"
#include "csrc/pjrt/adapter.h"
#include "csrc/pjrt/admission.h"
#include "csrc/pjrt/early_results.h"
#include "csrc/pjrt/failures.h"
#include "csrc/pjrt/nccl.h"
#include "csrc/pjrt/peak_memory.h"
#include "csrc/pjrt/plugin.h"
#include "csrc/pjrt/registry.h"
#include "csrc/pjrt/shared_memory.h"
#include "csrc/pjrt/watchdog.h"

namespace py = pybind11;

namespace torch_xla_triton {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

struct Plugin {
  const PJRT_Api& api;
};

// A Python object that XLA's threads call. It is never released, so that no thread needs the GIL
// to copy or drop it.
class Callback {
 public:
  explicit Callback(py::object target) : target_(target.release()) {}

  template <typename Body>
  auto With(Body body) const {
    py::gil_scoped_acquire gil;
    try {
      return body(target_);
    } catch (py::error_already_set& failure) {
      throw std::runtime_error(
          py::str("{}: {}").format(failure.type().attr("__name__"), failure.value()));
    }
  }

  // For a call that may be on the main thread. A signal's handler would run inside the callback,
  // and its exception, such as Ctrl-C's, cannot cross XLA. On another thread the signal waits.
  template <typename Body>
  auto WithoutSignals(Body body) const {
    std::optional<py::gil_scoped_release> release;
    if (PyGILState_Check()) release.emplace();
    return std::async(std::launch::async, [&] { return With(body); }).get();
  }

 private:
  py::handle target_;
};

ExecutableStore WrapStore(Callback store) {
  using MaybeString = std::optional<std::string>;
  return {
      [store](std::string_view program, std::string_view options) {
        return store.WithoutSignals([&](py::handle self) {
          return self.attr("key")(py::bytes(program), py::bytes(options)).cast<MaybeString>();
        });
      },
      [store](const std::string& key) {
        return store.WithoutSignals(
            [&](py::handle self) { return self.attr("load")(key).cast<MaybeString>(); });
      },
      [store](const std::string& key, std::string_view executable) {
        store.WithoutSignals(
            [&](py::handle self) { self.attr("save")(key, py::bytes(executable)); });
      },
      [store] { store.WithoutSignals([](py::handle self) { self.attr("count_hit")(); }); },
  };
}

std::optional<Callback> compilation_watcher;

// Tells the watcher that this thread starts a compilation. Dropping the result tells it of the end.
std::shared_ptr<void> ReportCompilation(std::string_view program) {
  if (!compilation_watcher) return nullptr;
  unsigned long thread = PyThread_get_thread_ident();
  PyObject* end = compilation_watcher->WithoutSignals(
      [&](py::handle start) { return start(py::bytes(program), thread).release().ptr(); });
  return std::shared_ptr<PyObject>(end, [](PyObject* function) {
    compilation_watcher->WithoutSignals([&](py::handle) {
      auto owned = py::reinterpret_steal<py::object>(function);
      if (!py::reinterpret_steal<py::object>(PyObject_CallNoArgs(function)))
        PyErr_WriteUnraisable(function);
    });
  });
}

Rewrite WrapRewrite(Callback rewrite) {
  return [rewrite](std::string_view program, int64_t room, const Rehearsal& rehearsal) {
    std::shared_ptr<void> report = ReportCompilation(program);
    return rewrite.WithoutSignals([&](py::handle function) {
      using Results = std::vector<std::pair<int64_t, int64_t>>;
      auto [rewritten, options, results, report_length, early_results] =
          function(py::bytes(program), room, Rehearsal(rehearsal))
              .cast<std::tuple<std::string, std::string, Results, size_t, std::vector<int64_t>>>();
      Changes changes{std::move(rewritten), std::move(options)};
      for (auto [bytes, donor] : results) changes.results.push_back({bytes, donor});
      changes.report_length = report_length;
      changes.early_results = std::move(early_results);
      changes.report = report;
      return changes;
    });
  };
}

Explain WrapExplain(Callback explain) {
  return [explain](const std::string& program, const auto& report, const auto& spoiled) {
    return explain.WithoutSignals([&](py::handle function) {
      py::object causes = function(py::bytes(program), report, spoiled);
      return causes.cast<Explain::result_type>();
    });
  };
}

// Runs `body` with the GIL. A thread that waits for the device while it holds the GIL would
// otherwise wait for ever, so after a while this gives up, and that thread gets the error.
void RunWithGilOrFail(const std::function<void()>& body) {
  struct Handover {
    std::atomic_flag claimed = ATOMIC_FLAG_INIT;
    std::packaged_task<void()> task;
  };
  auto handover = std::make_shared<Handover>();
  handover->task = std::packaged_task<void()>(body);
  std::future<void> done = handover->task.get_future();
  std::thread worker([handover] {
    py::gil_scoped_acquire gil;
    if (!handover->claimed.test_and_set()) handover->task();
  });
  if (done.wait_for(std::chrono::seconds(30)) == std::future_status::timeout &&
      !handover->claimed.test_and_set()) {
    worker.detach();
    throw std::runtime_error(
        "the interpreter could not get the GIL. Before the call that waits for this kernel, call "
        "torch_xla.sync() and torch_xla.core.xla_model.wait_device_ops()");
  }
  // It still uses Python after the task, and the process may end as soon as the graph has.
  worker.join();
  done.get();
}

Interpreter WrapInterpreter(Callback interpreter) {
  return [interpreter](std::string_view digest, std::array<unsigned, 3> grid,
                       const std::vector<Parameter>& parameters,
                       const std::vector<Buffer>& buffers) {
    auto call = [&](py::handle function) {
      py::list values, regions;
      for (const Parameter& parameter : parameters) {
        values.append(py::bytes(reinterpret_cast<const char*>(parameter.bytes), parameter.size));
      }
      for (const Buffer& buffer : buffers) {
        regions.append(py::make_tuple(reinterpret_cast<uintptr_t>(buffer.address), buffer.size,
                                      buffer.is_result));
      }
      function(digest, py::make_tuple(grid[0], grid[1], grid[2]), values, regions);
    };
    RunWithGilOrFail([&] { interpreter.With(call); });
  };
}

XLA_FFI_Handler_Bundle OnlyExecute(XLA_FFI_Handler* execute) {
  return {nullptr, nullptr, nullptr, execute};
}

template <typename Function>
Function* FromCapsule(const std::optional<py::capsule>& capsule) {
  return capsule ? reinterpret_cast<Function*>(capsule->get_pointer()) : nullptr;
}

void BindPlugin(py::module_& module) {
  using Stage = std::optional<py::capsule>;
  py::class_<Rehearsal>(module, "Rehearsal")
      .def_property_readonly("options",
                             [](const Rehearsal& self) { return py::bytes(self.options); })
      .def("optimize", [](const Rehearsal& self, std::string program) {
        {
          py::gil_scoped_release release;
          program = self.Optimize(std::move(program));
        }
        return py::bytes(program);
      });
  py::class_<Plugin>(module, "Plugin")
      .def(py::init([](const std::string& path) { return Plugin{OpenPlugin(path)}; }))
      .def_property_readonly("api_version",
                             [](const Plugin& plugin) {
                               return std::pair(plugin.api.pjrt_api_version.major_version,
                                                plugin.api.pjrt_api_version.minor_version);
                             })
      .def("adapt",
           [](const Plugin& plugin, std::string platform_name, std::string compile_options,
              py::object store, py::function rewrite) {
             AdaptPlugin(plugin.api, std::move(platform_name), std::move(compile_options),
                         WrapStore(Callback(store)), WrapRewrite(Callback(rewrite)));
           })
      .def(
          "register_gpu_kernels",
          [](const Plugin& plugin, bool record, bool blocking) {
            if (record && !blocking) {
              RegisterRecordingHandler(plugin.api, kKernelCallTarget, ExecuteOnGpu, RecordOnGpu);
            } else {
              RegisterHandler(plugin.api, kKernelCallTarget,
                              OnlyExecute(blocking ? ExecuteOnGpuAndWait : ExecuteOnGpu));
            }
            RegisterHandler(plugin.api, kKernelBatchTarget, OnlyExecute(ExecuteBatchOnGpu));
            RegisterHandler(plugin.api, kKernelTrialTarget, OnlyExecute(TimeOnGpu));
            RegisterHandler(plugin.api, kSendTarget, OnlyExecute(SendFromGpu));
          },
          py::arg("record"), py::arg("blocking"))
      .def("register_host_kernels",
           [](const Plugin& plugin, py::function interpreter) {
             SetInterpreter(WrapInterpreter(Callback(interpreter)));
             RegisterHandler(plugin.api, kKernelCallTarget, OnlyExecute(ExecuteOnHost));
             RegisterHandler(plugin.api, kKernelBatchTarget, OnlyExecute(ExecuteBatchOnHost));
             RegisterHandler(plugin.api, kSendTarget, OnlyExecute(SendFromHost));
           })
      .def("register_handler",
           [](const Plugin& plugin, const std::string& name, Stage instantiate, Stage prepare,
              Stage initialize, Stage execute) {
             RegisterHandler(
                 plugin.api, name,
                 {FromCapsule<XLA_FFI_Handler>(instantiate), FromCapsule<XLA_FFI_Handler>(prepare),
                  FromCapsule<XLA_FFI_Handler>(initialize), FromCapsule<XLA_FFI_Handler>(execute)});
           })
      .def("register_legacy_function",
           [](const Plugin& plugin, const std::string& name, py::capsule function, bool on_gpu) {
             RegisterHandler(plugin.api, name,
                             OnlyExecute(on_gpu ? ExecuteLegacyOnGpu : ExecuteLegacyOnHost));
             AddLegacyFunction(name, FromCapsule<std::remove_pointer_t<LegacyFunction>>(function));
           });
  module.def("watch_compilations", [](py::function start) { compilation_watcher.emplace(start); });
  module.def("explain_failures_with",
             [](py::function explain) { ExplainFailuresWith(WrapExplain(Callback(explain))); });
  module.def("take_failure", TakeFailure, ReleaseGil());
  module.def("spin_while_running", SpinWhileRunning, ReleaseGil());
  module.def("early_downloads", EarlyDownloads);
  module.def("refuse_to_start", RefuseToStart);
  module.def("leave_plugin_to_parent", LeavePluginToParent);
  module.attr("SET_EXECUTION_REQUEST") = reinterpret_cast<uintptr_t>(RequestOfThisThread);
  module.def("reset_peak_at_next_query", ResetPeakAtNextQuery);
  module.def("supply_all_to_all", SupplyAllToAll);
  module.def("watch_executions",
             [](double seconds) { WatchExecutions(std::chrono::duration<double>(seconds)); });
}

void BindSharedMemory(py::module_& module) {
  struct Loan {
    std::weak_ptr<void> held;
  };
  py::class_<Loan>(module, "Loan").def_property_readonly("is_over", [](const Loan& loan) {
    return loan.held.expired();
  });
  module.def("without_transfer", [](py::function upload, uintptr_t address) {
    WithoutTransfer scope(reinterpret_cast<void*>(address));
    return std::pair(upload(), Loan{scope.loan});
  });
}

void BindCuda(py::module_& module) {
  using cuda::DeviceInfo;
  py::class_<DeviceInfo>(module, "DeviceInfo")
      .def_readonly("ordinal", &DeviceInfo::ordinal)
      .def_readonly("name", &DeviceInfo::name)
      .def_readonly("capability", &DeviceInfo::capability)
      .def_readonly("multiprocessors", &DeviceInfo::multiprocessors)
      .def_readonly("max_shared_bytes", &DeviceInfo::max_shared_bytes)
      .def_readonly("max_registers", &DeviceInfo::max_registers)
      .def_readonly("clock_khz", &DeviceInfo::clock_khz)
      .def_readonly("memory_clock_khz", &DeviceInfo::memory_clock_khz)
      .def_readonly("memory_bus_bits", &DeviceInfo::memory_bus_bits)
      .def_readonly("torch_properties", &DeviceInfo::torch_properties);
  module.def("driver_version", cuda::DriverVersion, ReleaseGil());
  module.def("list_devices", cuda::ListDevices, ReleaseGil());
  module.def(
      "load_kernel",
      [](const std::string& digest, std::string symbol, std::string cubin,
         std::vector<size_t> parameter_sizes, unsigned threads, unsigned shared_bytes,
         cuda::Dim3 cluster, bool cooperative, const std::vector<int>& ordinals) {
        cuda::LoadKernel(digest,
                         {std::move(symbol), std::move(cubin), std::move(parameter_sizes), threads,
                          shared_bytes, cluster, cooperative},
                         ordinals);
      },
      ReleaseGil());
  module.def(
      "blocks_per_multiprocessor",
      [](const std::string& digest) { return cuda::FindKernel(digest).BlocksPerMultiprocessor(); },
      ReleaseGil());
  module.def("gpu_handler_calls", GpuHandlerCalls);
}

}  // namespace
}  // namespace torch_xla_triton

PYBIND11_MODULE(_C, module) {
  torch_xla_triton::BindPlugin(module);
  torch_xla_triton::BindSharedMemory(module);
  torch_xla_triton::BindCuda(module);
}
