// The two reductions of a squeeze-and-excite gate, which recompute the activation from the norm's input.
#include "kernels/norm/rows.cuh"

namespace jcc {
namespace {

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    GateSqueezeKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = kRowsInFlight;
  A p[kVectorRows][V];
  LoadPerChannel(args, args.vectors, args.per_sample, p);
  const A alpha = args.activation.alpha;
  Sums<A, 1> sums[V] = {};
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> x[U];
    rows.Load(args.x, x);
    WithActivation(args.activation.kind, alpha, [&](auto activation) {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (!rows.Has(u)) break;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          sums[v].Merge({{activation.Value(fma(x[u][v] - p[kCenter][v], p[kGain][v], p[kShift][v]))}});
        }
      }
    });
  });
  WriteChannelParts(args, sums);
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    GateBackwardReduceKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = 3;  // The five sums leave no registers for a fourth row.
  A p[kVectorRows][V];
  LoadPerChannel(args, args.vectors, args.per_sample, p);
  const A alpha = args.activation.alpha;
  Sums<A, kGateSums> sums[V] = {};
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> dy[U], x[U];
    rows.Load(args.dy, dy);
    rows.Load(args.x, x);
    WithActivation(args.activation.kind, alpha, [&](auto activation) {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (!rows.Has(u)) break;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          const A deviation = x[u][v] - p[kCenter][v], before = fma(deviation, p[kGain][v], p[kShift][v]);
          const A slope = activation.Gradient(before, A{1}), g = dy[u][v] * slope;
          sums[v].Merge({{dy[u][v] * activation.Value(before), g, g * deviation, slope, slope * deviation}});
        }
      }
    });
  });
  WriteChannelParts(args, sums);
}

}  // namespace

cudaError_t GateSqueeze(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(GateSqueezeKernel<T, width()>, stream, args);
    MergeChannelParts<Sums<Accumulator<T>, 1>>(stream, args);
  });
}

cudaError_t GateBackwardReduce(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(GateBackwardReduceKernel<T, width()>, stream, args);
    MergeChannelParts<Sums<Accumulator<T>, kGateSums>>(stream, args);
  });
}

}  // namespace jcc
