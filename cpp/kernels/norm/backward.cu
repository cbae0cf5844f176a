#include "kernels/norm/rows.cuh"

namespace jcc {
namespace {

// Calls use(f), where f(dy, x, residual, v, g, deviation) recovers the gradient before the activation
// and the deviation from the center.
template <typename A, int N, int V, typename Use>
__device__ __forceinline__ void WithRecovery(const NormArgs& args, A alpha, const A (&p)[N][V], Use use) {
  if (args.inplace) {
    WithInvertible(args.activation.kind, alpha, [&](auto activation) {
      use([&](A dy, A y, A, int v, A& g, A& deviation) {
        g = activation.GradientFromOutput(y, dy);
        deviation = activation.Inverse(y) - p[kShift][v];
      });
    });
  } else {
    WithActivation(args.activation.kind, alpha, [&](auto activation) {
      use([&](A dy, A x, A residual, int v, A& g, A& deviation) {
        deviation = x - p[kCenter][v];
        g = activation.Gradient(fma(deviation, p[kGain][v], p[kShift][v]) + residual, dy);
      });
    });
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    NormBackwardReduceKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = kRowsInFlight;
  A p[kVectorRows][V];
  LoadPerChannel(args, args.vectors, args.per_sample, p);
  const A alpha = args.activation.alpha;
  Sums<A, kNormSums> sums[V] = {};
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> dy[U], x[U], residual[U] = {};
    rows.Load(args.dy, dy);
    rows.Load(args.x, x);
    if (args.residual) rows.Load(args.residual, residual);
    WithRecovery(args, alpha, p, [&](auto recover) {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (!rows.Has(u)) break;
        A g[V], deviation;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          recover(dy[u][v], x[u][v], residual[u][v], v, g[v], deviation);
          sums[v].Merge({{g[v], g[v] * deviation}});
        }
        if (args.out) rows.Store(u, g);
      }
    });
  });
  WriteChannelParts(args, sums);
}

// The registers hold a gate or a skip connection's gradient, but not both.
template <typename T, int V, bool kAddsSkip>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    NormBackwardApplyKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = kRowsInFlight;
  A p[kVectorRows][V], c[kCorrectionRows][V], gate[2][V];
  LoadPerChannel(args, args.vectors, args.per_sample, p);
  LoadPerChannel(args, args.correction, args.per_sample, c);
  const bool is_gated = !kAddsSkip && args.gate;
  if (is_gated) LoadPerChannel(args, args.gate, true, gate);
  const A alpha = args.activation.alpha;
  ForEachRows<T, V, U, Walk::kForwards>(args, [&](const auto& rows) {
    Pack<T, V> dy[U], x[U], skip[U];
    rows.Load(args.dy, dy);
    rows.Load(args.x, x);
    if constexpr (kAddsSkip) rows.Load(args.skip, skip);
    bool unmasked[U];
#pragma unroll
    for (int u = 0; u < U; ++u) unmasked[u] = rows.Unmasked(u);
    WithRecovery(args, alpha, p, [&](auto recover) {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        A dx[V];
#pragma unroll
        for (int v = 0; v < V; ++v) {
          A g, deviation;
          const A incoming = is_gated ? fma(dy[u][v], gate[kFactor][v], gate[kAddend][v]) : dy[u][v];
          recover(incoming, x[u][v], A{0}, v, g, deviation);
          const A correction = fma(deviation, c[kSlope][v], c[kOffset][v]);
          dx[v] = fma(g, p[kGain][v], unmasked[u] ? correction : A{0});
          if constexpr (kAddsSkip) dx[v] += skip[u][v];
        }
        rows.Store(u, dx);
      }
    });
  });
}

}  // namespace

cudaError_t NormBackwardReduce(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(NormBackwardReduceKernel<T, width()>, stream, args);
    MergeChannelParts<Sums<Accumulator<T>, kNormSums>>(stream, args);
  });
}

cudaError_t NormBackwardApply(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(args.skip ? NormBackwardApplyKernel<T, width(), true> : NormBackwardApplyKernel<T, width(), false>,
           stream, args);
  });
}

}  // namespace jcc
