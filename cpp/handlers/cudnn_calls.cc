// Any cuDNN graph. Its tensors are the call's operands and results, and the last result is the workspace.
#include "cudnn/plans.h"
#include "handlers/buffers.h"
#include "handlers/handlers.h"

namespace jcc {
namespace {

// An executable holds its plans, since a CUDA graph that it captured may refer to their code.
class HeldPlans {
 public:
  static inline ffi::TypeId id = {};

  Plan& For(int device, std::string_view graph, std::string_view engine, const ffi::RemainingRets& results) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Plan>& plan = by_device_[device];
    if (!plan) {
      const int64_t workspace = results.get<ffi::AnyBuffer>(results.size() - 1).value()->size_bytes();
      plan = GetPlanOrSubstitute({device, std::string(graph), std::string(engine)}, workspace);
    }
    return *plan;
  }

 private:
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Plan>> by_device_;
};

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
    std::vector<void*> tensors;
    for (const ffi::AnyBuffer& buffer : buffers.All()) tensors.push_back(buffer.untyped_data());
    void* workspace = tensors.back();
    tensors.pop_back();
    plans->For(device, graph, engine, results).Execute(stream, tensors, workspace);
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

}  // namespace

Handlers CudnnHandlers() {
  Handlers handlers;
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
