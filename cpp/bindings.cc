// What Python sees: the handlers as capsules, and queries about our kernels and cuDNN's plans.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "calls/call.h"
#include "cudnn/plans.h"
#include "handlers/handlers.h"

namespace nb = nanobind;

namespace {

// A kernel's name and configuration, each array's name, type, shape and address, and the settings.
using Described = std::tuple<std::string, std::string,
                             std::vector<std::tuple<std::string, std::string, jcc::Shape, uintptr_t>>,
                             std::map<std::string, std::variant<std::string, std::vector<double>>>>;

struct Declared {
  jcc::Launches launches;
  int64_t workspace;
  double cycles;
};

Declared Declare(const Described& described, int64_t workspace_bytes, uintptr_t workspace) {
  const auto& [name, configuration, types, settings] = described;
  std::vector<jcc::Array> arrays;
  for (const auto& [array, type, shape, address] : types) {
    arrays.push_back({array, jcc::TypeNamed(type), shape, reinterpret_cast<void*>(address)});
  }
  auto setting = [&all = settings](const std::string& key) {
    if (!all.count(key)) throw std::runtime_error("the call lacks its attribute " + key);
    return all.at(key);
  };
  auto numbers = [&](const std::string& key) { return std::get<std::vector<double>>(setting(key)); };
  auto text = [&](const std::string& key) { return std::get<std::string>(setting(key)); };
  jcc::Lasting lasting{
      {static_cast<int>(numbers("architecture").at(0)), static_cast<int>(numbers("shared_memory").at(0))}};
  jcc::Call call(std::move(arrays), {numbers, text}, lasting, workspace_bytes,
                 reinterpret_cast<void*>(workspace));
  jcc::Launches launches = jcc::Declare(name, configuration, call);
  return {std::move(launches), call.WorkspaceTaken(), call.expected_cycles};
}

jcc::Cubin CompileInPython(nb::handle compile, const jcc::KernelSource& source, int architecture) {
  const nb::gil_scoped_acquire gil;
  try {
    const auto [symbol, code] =
        nb::cast<std::pair<std::string, nb::bytes>>(compile(source.text, source.name, architecture));
    return {symbol, {code.c_str(), code.size()}};
  } catch (const nb::python_error& error) {
    throw std::runtime_error(nb::str(error.value()).c_str());
  }
}

}  // namespace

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

  module.def("held_type", [] {
    nb::dict type;
    type["type_id"] = nb::capsule(jcc::HeldId());
    type["type_info"] = nb::capsule(jcc::HeldInfo());
    return type;
  });

  // The files of kernels/, which the build writes into a table.
  module.def("headers", []() -> std::map<std::string, std::string> {
    return {
#include "headers.inc"
    };
  });

  // `compile` gives a kernel's symbol and cubin, from its text, its name and an architecture.
  module.def("set_compiler", [](nb::callable compile) {
    jcc::SetCompiler([kept = compile.release()](const jcc::KernelSource& source, int architecture) {
      return CompileInPython(kept, source, architecture);
    });
  });

  module.def("kernels", [] {
    std::map<std::string, std::vector<std::string>> configurations;
    for (const jcc::Kernel& kernel : jcc::AllKernels())
      configurations[kernel.name].push_back(kernel.configuration);
    return configurations;
  });

  // Returns the workspace's bytes, the expected cycles, and each launch's text, name and dynamic shared
  // memory. Raises ValueError beyond the kernel's limits, and RuntimeError for a fault.
  module.def("check_call", [](const Described& call, int64_t workspace_limit) {
    const Declared declared = Declare(call, workspace_limit, 0);
    std::vector<std::tuple<std::string, std::string, int>> launches;
    for (const jcc::Launch& launch : declared.launches) {
      launches.emplace_back(launch.source.text, launch.source.name, launch.shared_bytes);
    }
    return std::tuple(declared.workspace, declared.cycles, launches);
  });

  // Runs a call without XLA, on the default stream of the current context. That suits compute-sanitizer.
  module.def(
      "launch_call",
      [](const Described& call, int device, uintptr_t workspace, int64_t workspace_bytes) {
        for (const jcc::Launch& launch : Declare(call, workspace_bytes, workspace).launches) {
          jcc::Start(jcc::Load(device, launch.source), launch, nullptr);
        }
      },
      WithoutGil());

  module.def("tensor_bytes", &jcc::TensorBytes);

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
