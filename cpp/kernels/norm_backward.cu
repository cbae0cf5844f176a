#include "kernels/norm.cuh"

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
__global__ void __launch_bounds__(kBlockThreads, 2)
    NormBackwardReduceKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = 4;
  A p[3][V];
  LoadVectors(args, args.vectors, p);
  const A alpha = args.activation.alpha;
  Sums<A, 2> sums[V] = {};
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
  WritePart(sums, args.columns, args.workspace);
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, 2)
    NormBackwardApplyKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  constexpr int U = 4;
  A p[5][V], sums[2][V], offset[V], slope[V];
  LoadVectors(args, args.vectors, p);
  LoadVectors(args, args.sums, sums);
#pragma unroll
  for (int v = 0; v < V; ++v) {
    offset[v] = p[kSumWeight][v] * sums[0][v];
    slope[v] = p[kCrossWeight][v] * sums[1][v];
  }
  const A alpha = args.activation.alpha;
  ForEachRows<T, V, U, Walk::kForwards>(args, [&](const auto& rows) {
    Pack<T, V> dy[U], x[U];
    rows.Load(args.dy, dy);
    rows.Load(args.x, x);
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
          recover(dy[u][v], x[u][v], A{0}, v, g, deviation);
          const A correction = fma(deviation, slope[v], offset[v]);
          dx[v] = fma(g, p[kGain][v], unmasked[u] ? correction : A{0});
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
    NormBackwardReduceKernel<T, width()>
        <<<args.tiling.Grid(args.columns), args.tiling.Block(), 0, stream>>>(args);
    MergeChannels<Sums<Accumulator<T>, 2>>(stream, args);
  });
}

cudaError_t NormBackwardApply(cudaStream_t stream, const NormArgs& args) {
  return ForTypeAndWidth<kNormAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    NormBackwardApplyKernel<T, width()>
        <<<args.tiling.Grid(args.columns), args.tiling.Block(), 0, stream>>>(args);
  });
}

}  // namespace jcc
