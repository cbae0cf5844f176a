#include "kernels/norm/rows.cuh"

namespace jcc {
namespace {

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    NormStatisticsKernel(const __grid_constant__ NormArgs args) {
  constexpr int U = 2 * kRowsInFlight;
  RunningMoments<T, V> running;
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> x[U];
    rows.Load(args.x, x);
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (rows.Unmasked(u)) running.Add(x[u]);
    }
  });
  Moments<Accumulator<T>> moments[V];
  running.Finish(moments);
  WriteChannelParts(args, moments);
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    NormApplyKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = kRowsInFlight;
  A p[kVectorRows][V];
  LoadPerChannel(args, args.vectors, args.per_sample, p);
  A gate[1][V];
  if (args.gate) LoadPerChannel(args, args.gate, true, gate);
  const A alpha = args.activation.alpha;
  ForEachRows<T, V, U, Walk::kForwards>(args, [&](const auto& rows) {
    Pack<T, V> x[U], residual[U] = {};
    rows.Load(args.x, x);
    if (args.residual) rows.Load(args.residual, residual);
    WithActivation(args.activation.kind, alpha, [&](auto activation) {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        A y[V];
#pragma unroll
        for (int v = 0; v < V; ++v) {
          y[v] = activation.Value(fma(x[u][v] - p[kCenter][v], p[kGain][v], p[kShift][v]) + residual[u][v]);
          if (args.gate) y[v] *= gate[kFactor][v];
        }
        rows.Store(u, y);
      }
    });
  });
}

}  // namespace

cudaError_t NormStatistics(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(NormStatisticsKernel<T, width()>, stream, args);
    MergeChannelParts<Moments<Accumulator<T>>>(stream, args);
  });
}

cudaError_t NormApply(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(NormApplyKernel<T, width()>, stream, args);
  });
}

}  // namespace jcc
