#include "kernels/norm.cuh"

namespace jcc {
namespace {

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, 2)
    NormStatisticsKernel(const __grid_constant__ NormArgs args) {
  constexpr int U = 8;
  RunningMoments<T, V> running;
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> x[U];
    rows.Load(args.x, x);
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (rows.Unmasked(u)) running.Add(x[u]);
    }
  });
  running.Write(args.columns, args.workspace);
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, 2) NormApplyKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = 4;
  A p[3][V];
  LoadVectors(args, args.vectors, p);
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
    NormStatisticsKernel<T, width()>
        <<<args.tiling.Grid(args.columns), args.tiling.Block(), 0, stream>>>(args);
    MergeChannels<Moments<Accumulator<T>>>(stream, args);
  });
}

cudaError_t NormApply(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    NormApplyKernel<T, width()><<<args.tiling.Grid(args.columns), args.tiling.Block(), 0, stream>>>(args);
  });
}

}  // namespace jcc
