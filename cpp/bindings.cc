// What Python sees: the handlers as capsules, and queries about our kernels and cuDNN's plans.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cudnn/plans.h"
#include "handlers/call.h"
#include "handlers/handlers.h"

namespace nb = nanobind;

NB_MODULE(_ext, module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  module.def("handlers", [] {
    nb::dict by_name;
    for (const jcc::Handlers& handlers : {jcc::CudnnHandlers(), jcc::KernelHandlers()}) {
      for (const auto& [name, stages] : handlers) {
        nb::dict by_stage;
        for (const auto& [stage, handler] : stages) {
          by_stage[stage.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
        }
        by_name[name.c_str()] = by_stage;
      }
    }
    return by_name;
  });

  module.def("held_plans_type", [] {
    nb::dict type;
    type["type_id"] = nb::capsule(jcc::HeldPlansId());
    type["type_info"] = nb::capsule(jcc::HeldPlansInfo());
    return type;
  });

  module.def("activations", [] {
    return std::vector<std::string>(std::begin(jcc::kActivationNames), std::end(jcc::kActivationNames));
  });

  module.def("kernels", [] {
    std::map<std::string, std::vector<std::string>> configurations;
    for (const jcc::Kernel& kernel : jcc::AllKernels())
      configurations[kernel.name].push_back(kernel.configuration);
    return configurations;
  });

  // Returns the workspace's bytes and the expected cycles. Raises ValueError beyond the kernel's limits, and
  // RuntimeError for a fault.
  module.def("check_call",
             [](const std::string& name, const std::string& configuration,
                const std::vector<std::tuple<std::string, std::string, jcc::Shape>>& types,
                const std::map<std::string, std::vector<double>>& settings, int64_t workspace_limit) {
               std::vector<jcc::Array> arrays;
               for (const auto& [array, type, shape] : types)
                 arrays.push_back({array, jcc::TypeNamed(type), shape});
               auto setting = [&](const std::string& key) {
                 if (!settings.count(key)) throw std::runtime_error("the call lacks its attribute " + key);
                 return settings.at(key);
               };
               jcc::Call call(std::move(arrays), setting, workspace_limit);
               jcc::Prepare(name, configuration, call);
               return std::pair(call.WorkspaceTaken(), call.expected_cycles);
             });

  module.def("tensor_bytes", &jcc::TensorBytes);

  module.def("built_for_cuda", [] { return CUDART_VERSION; });

  module.def("cudnn_library", [] {
    const jcc::Library& library = jcc::AdoptCudnn();
    return std::tuple(library.version, library.cuda_version, library.path);
  });

  module.def(
      "list_engines",
      [](int device, const std::string& graph) {
        std::vector<std::pair<std::string, bool>> engines;
        for (const jcc::Engine& engine : jcc::ListEngines(device, graph)) {
          engines.emplace_back(engine.name, engine.compiled_at_runtime);
        }
        return engines;
      },
      WithoutGil());

  module.def(
      "build_plan",
      [](int device, const std::string& graph, const std::string& engine, int64_t workspace_limit) {
        return jcc::GetPlan({device, graph, engine}, workspace_limit)->Workspace();
      },
      WithoutGil());

  module.def(
      "forget_plan",
      [](int device, const std::string& graph, const std::string& engine) {
        jcc::ForgetPlan({device, graph, engine});
      },
      WithoutGil());

  module.def("live_plans", &jcc::LivePlans);
}
