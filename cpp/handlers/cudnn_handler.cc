// Any cuDNN graph. Its tensors are the call's operands and results, and the last result is the workspace.
#include "cudnn/device.h"
#include "cudnn/plans.h"
#include "handlers/handlers.h"
#include "handlers/xla.h"
#include "kernels/trial/trial.h"

namespace jcc {
namespace {

// An executable holds its plans, since a CUDA graph that it captured may refer to their code.
class HeldPlans {
 public:
  static inline ffi::TypeId id = {};

  Plan& For(int device, std::string_view graph, std::string_view engine, const ffi::RemainingRets& results) {
    if (Plan* held = Held(device)) return *held;
    // Without the lock, since XLA aborts if one GPU waits for the builds of all the others.
    const int64_t workspace = results.get<ffi::AnyBuffer>(results.size() - 1).value()->size_bytes();
    auto plan = GetPlanOrSubstitute({device, std::string(graph), std::string(engine)}, workspace);
    const std::lock_guard lock(mutex_);
    return *by_device_.try_emplace(device, std::move(plan)).first->second;
  }

 private:
  Plan* Held(int device) {
    const std::lock_guard lock(mutex_);
    const auto found = by_device_.find(device);
    return found == by_device_.end() ? nullptr : found->second.get();
  }

  std::mutex mutex_;
  std::map<int, std::shared_ptr<Plan>> by_device_;
};

void Run(Plan& plan, cudaStream_t stream, const Buffers& buffers) {
  std::vector<Memory> tensors;
  for (const ffi::AnyBuffer& array : buffers.arrays) {
    tensors.push_back({array.untyped_data(), static_cast<int64_t>(array.size_bytes())});
  }
  plan.Execute(stream, tensors, {buffers.workspace, buffers.workspace_bytes});
}

ffi::ErrorOr<std::unique_ptr<HeldPlans>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                     ffi::Dictionary) {
  return std::make_unique<HeldPlans>();
}

// Runs before any capture. An executable from JAX's persistent cache was never lowered in this process,
// so its plan is built here, from the attributes alone.
ffi::Error Initialize(HeldPlans* plans, int32_t device, ffi::RemainingArgs, ffi::RemainingRets results,
                      std::string_view graph, std::string_view engine) {
  return Guarded([&] { plans->For(device, graph, engine, results); });
}

ffi::Error Execute(cudaStream_t stream, HeldPlans* plans, int32_t device, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, std::string_view graph, std::string_view engine) {
  return Guarded([&] {
    const Buffers buffers(operands, results);
    Run(plans->For(device, graph, engine, results), stream, buffers);
  });
}

// Times the engine whose name is the first operand, so that one compiled program serves all of a graph's.
// The first result is the time before and after. It waits for the stream, and is only for tuning.
ffi::Error Trial(cudaStream_t stream, int32_t device, ffi::Buffer<ffi::U8> name, ffi::RemainingArgs operands,
                 ffi::ResultBuffer<ffi::U32> clocks, ffi::RemainingRets results, std::string_view graph,
                 int64_t delay) {
  return Guarded([&] {
    std::string engine(name.size_bytes(), '\0');
    Check(cudaMemcpyAsync(engine.data(), name.untyped_data(), engine.size(), cudaMemcpyDeviceToHost, stream),
          "read an engine's name");
    Check(cudaStreamSynchronize(stream), "wait for the stream");
    const Buffers buffers(operands, results);
    const auto plan = GetPlan({device, std::string(graph), engine.c_str()}, buffers.workspace_bytes);
    if (clocks->size_bytes() != 2 * sizeof(uint64_t)) throw std::runtime_error("the clocks need 16 bytes");
    auto* times = static_cast<uint64_t*>(clocks->untyped_data());
    Check(ReadClock(stream, delay, times), "read the clock");
    Run(*plan, stream, buffers);
    Check(ReadClock(stream, 0, times + 1), "read the clock");
  });
}

template <typename Binding>
auto WithPlan(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::State<HeldPlans>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("graph")
      .template Attr<std::string_view>("engine");
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, WithPlan(ffi::Ffi::BindInitialize()));
XLA_FFI_DEFINE_HANDLER(kExecute, Execute, WithPlan(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>()),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kTrial, Trial,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Arg<ffi::Buffer<ffi::U8>>()
                           .RemainingArgs()
                           .Ret<ffi::Buffer<ffi::U32>>()
                           .RemainingRets()
                           .Attr<std::string_view>("graph")
                           .Attr<int64_t>("delay"));

}  // namespace

Handlers CudnnHandlers() {
  Handlers handlers = {{"jcc_cudnn_trial", {{"execute", kTrial}}}};
  // The names differ only so that programs and profiles can be read.
  for (const char* name :
       {"conv_fprop", "conv_dgrad", "conv_wgrad", "norm_forward", "norm_inference", "norm_backward"}) {
    handlers[std::string("jcc_cudnn_") + name] = {
        {"instantiate", kInstantiate}, {"initialize", kInitialize}, {"execute", kExecute}};
  }
  return handlers;
}

XLA_FFI_TypeId* HeldPlansId() { return &HeldPlans::id; }

const XLA_FFI_TypeInfo* HeldPlansInfo() {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<HeldPlans>();
  return &kInfo;
}

}  // namespace jcc
