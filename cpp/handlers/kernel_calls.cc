// Our own kernels. Operands and results are those of the pass, and a reduction's last result is its
// workspace.
#include <cstring>

#include "cudnn/device.h"
#include "handlers/buffers.h"
#include "handlers/handlers.h"
#include "kernels/depthwise.h"
#include "kernels/norm.h"
#include "kernels/trial.h"

namespace jcc {
namespace {

struct Call {
  cudaStream_t stream;
  Buffers buffers;
  ffi::Dictionary attributes;

  template <typename T>
  T Get(std::string_view name) const {
    auto value = attributes.get<T>(name);
    if (value.has_error()) throw std::runtime_error("the call lacks its attribute " + std::string(name));
    return *value;
  }

  int Int(std::string_view name) const { return Get<int64_t>(name); }
  bool Flag(std::string_view name) const { return Get<bool>(name); }
  Tiling GetTiling() const { return {Int("width"), Int("lanes"), Int("blocks")}; }
  Activation GetActivation() const { return {ActivationKind(Int("activation")), Get<double>("alpha")}; }
  const ffi::AnyBuffer& Data() const { return buffers.All().at(0); }

  DType Type() const {
    switch (Data().element_type()) {
      case ffi::F16:
        return DType::kF16;
      case ffi::BF16:
        return DType::kBF16;
      case ffi::F32:
        return DType::kF32;
      case ffi::F64:
        return DType::kF64;
      default:
        throw std::runtime_error("the kernels take floating-point arrays");
    }
  }
};

NormArgs NormShape(const Call& call) {
  NormArgs args{call.Type(), call.GetTiling()};
  args.channels = call.Data().dimensions().back();
  args.columns = args.channels * call.Int("pixels_per_row");
  args.rows = call.Data().element_count() / args.columns;
  return args;
}

void TakeMask(Call& call, NormArgs& args) {
  if (!call.Flag("masked")) return;
  const ffi::AnyBuffer& mask = call.buffers.Next();
  args.mask = static_cast<const bool*>(mask.untyped_data());
  args.mask_per_row = mask.element_count() != call.Data().element_count();
}

NormArgs NormBackwardOperands(Call& call) {
  NormArgs args = NormShape(call);
  args.activation = call.GetActivation();
  args.inplace = call.Flag("inplace");
  args.dy = call.buffers.Take();
  args.x = call.buffers.Take();
  args.vectors = call.buffers.Take();
  return args;
}

cudaError_t Statistics(Call& call) {
  NormArgs args = NormShape(call);
  args.x = call.buffers.Take();
  TakeMask(call, args);
  args.reduced = call.buffers.Take();
  args.workspace = call.buffers.Take();
  return NormStatistics(call.stream, args);
}

cudaError_t Apply(Call& call) {
  NormArgs args = NormShape(call);
  args.activation = call.GetActivation();
  args.x = call.buffers.Take();
  args.vectors = call.buffers.Take();
  args.residual = call.buffers.Take(call.Flag("residual"));
  args.out = call.buffers.Take();
  return NormApply(call.stream, args);
}

cudaError_t BackwardReduce(Call& call) {
  NormArgs args = NormBackwardOperands(call);
  args.residual = call.buffers.Take(call.Flag("residual"));
  args.reduced = call.buffers.Take();
  args.out = call.buffers.Take(call.Flag("gives_gradient"));
  args.workspace = call.buffers.Take();
  return NormBackwardReduce(call.stream, args);
}

cudaError_t BackwardApply(Call& call) {
  NormArgs args = NormBackwardOperands(call);
  args.sums = call.buffers.Take();
  TakeMask(call, args);
  args.out = call.buffers.Take();
  return NormBackwardApply(call.stream, args);
}

DepthwiseArgs DepthwiseShape(const Call& call) {
  DepthwiseArgs args{call.Type(), call.GetTiling()};
  args.batch = call.Data().dimensions().front();
  args.channels = call.Data().dimensions().back();
  const auto axes = call.Get<ffi::Span<const int32_t>>("axes");
  if (axes.size() * sizeof(int32_t) != sizeof(args.axes))
    throw std::runtime_error("the call needs three axes");
  std::memcpy(args.axes, axes.begin(), sizeof(args.axes));
  args.activation = call.GetActivation();
  return args;
}

using DepthwiseLaunch = cudaError_t (*)(cudaStream_t, const DepthwiseArgs&);

template <DepthwiseLaunch kGeneral, DepthwiseLaunch kSliding>
cudaError_t Depthwise(Call& call) {
  DepthwiseArgs args = DepthwiseShape(call);
  args.parts = call.Int("parts");
  args.a = call.buffers.Take();
  args.b = call.buffers.Take();
  args.bias = call.buffers.Take<float>(call.Flag("bias"));
  args.residual = call.buffers.Take(call.Flag("residual"));
  args.out = call.buffers.Take();
  args.moments = call.buffers.Take<float>(call.Flag("moments"));
  args.workspace = call.buffers.Take<float>();
  if (!call.attributes.contains("band_rows")) return kGeneral(call.stream, args);
  args.band_rows = call.Int("band_rows");
  return kSliding(call.stream, args);
}

cudaError_t DepthwiseNormBackward(Call& call) {
  DepthwiseArgs args = DepthwiseShape(call);
  NormBehind norm;
  args.band_rows = call.Int("band_rows");
  args.a = call.buffers.Take();
  norm.y = call.buffers.Take();
  norm.vectors = call.buffers.Take<float>();
  norm.sums = call.buffers.Take<float>();
  norm.x = call.buffers.Take();
  args.b = call.buffers.Take();
  args.out = call.buffers.Take();
  norm.kernel_gradient = call.buffers.Take();
  args.workspace = call.buffers.Take<float>();
  return SlidingBackward(call.stream, args, norm);
}

// Its operands only make it wait for them.
cudaError_t Clock(Call& call) {
  return ReadClock(call.stream, call.Int("delay"),
                   static_cast<uint64_t*>(call.buffers.All().back().untyped_data()));
}

cudaError_t Noise(Call& call) {
  return FillWithNoise(call.stream, call.Type(), call.Data().element_count(), call.Int("seed"),
                       call.Get<double>("scale"), call.buffers.Take());
}

// Operands after the first only make it wait for them.
cudaError_t Summarise(Call& call) {
  const ffi::AnyBuffer &data = call.Data(), &sums = call.buffers.All().back();
  return Digest(call.stream, call.Type(), data.element_count(), data.untyped_data(), sums.element_count(),
                static_cast<float*>(sums.untyped_data()));
}

template <cudaError_t (*kLaunch)(Call&)>
ffi::Error Execute(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    Call call{stream, Buffers(operands, results), attributes};
    Check(kLaunch(call), "launch a kernel");
  });
}

template <cudaError_t (*kLaunch)(Call&)>
Handlers::mapped_type Stages() {
  XLA_FFI_DEFINE_HANDLER(
      kExecute, Execute<kLaunch>,
      ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets().Attrs(),
      {ffi::Traits::kCmdBufferCompatible});
  return {{"execute", kExecute}};
}

}  // namespace

Handlers KernelHandlers() {
  return {{"jcc_norm_statistics", Stages<Statistics>()},
          {"jcc_norm_apply", Stages<Apply>()},
          {"jcc_norm_backward_reduce", Stages<BackwardReduce>()},
          {"jcc_norm_backward_apply", Stages<BackwardApply>()},
          {"jcc_depthwise_fprop", Stages<Depthwise<DepthwiseFprop, SlidingFprop>>()},
          {"jcc_depthwise_dgrad", Stages<Depthwise<DepthwiseDgrad, SlidingDgrad>>()},
          {"jcc_depthwise_wgrad", Stages<Depthwise<DepthwiseWgrad, SlidingWgrad>>()},
          {"jcc_depthwise_norm_backward", Stages<DepthwiseNormBackward>()},
          {"jcc_clock", Stages<Clock>()},
          {"jcc_noise", Stages<Noise>()},
          {"jcc_digest", Stages<Summarise>()}};
}

}  // namespace jcc
