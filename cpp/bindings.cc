// What Python sees: the handlers as capsules, and queries about cuDNN and its plans.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cudnn/plans.h"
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
