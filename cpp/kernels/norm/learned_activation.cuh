// An activation with operands that no norm precedes, each way. _passes/learned_activation.py defines them.
#pragma once

#include "kernels/norm/rows.cuh"

namespace jcc {

// Here `vectors` has only the activation's rows.
template <typename T, typename F, int V>
__device__ void LoadActivations(const NormArgs& args, F (&activations)[V]) {
  Accumulator<T> rows[F::kOperands][V];
  LoadPerChannel(args, args.vectors, args.per_sample, rows);
#pragma unroll
  for (int v = 0; v < V; ++v)
    activations[v] = MakeActivation<F>(args.alpha, [&](int i) { return rows[i][v]; });
}

template <typename T, int V, typename F>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    ActivateKernel(const __grid_constant__ NormArgs args) {
  constexpr int U = kRowsInFlight;
  F activations[V];
  LoadActivations<T>(args, activations);
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> x[U];
    rows.Load(args.x, x);
#pragma unroll
    for (int u = 0; u < U; ++u) {
      Accumulator<T> y[V];
#pragma unroll
      for (int v = 0; v < V; ++v) y[v] = activations[v].Value(x[u][v]);
      rows.Store(u, y);
    }
  });
}

template <typename T, int V, typename F, bool kAddsSkip>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    ActivateBackwardKernel(const __grid_constant__ NormArgs args) {
  using A = Accumulator<T>;
  using Terms = Sums<A, 1 + F::kOperands>;
  constexpr int U = V > 4 ? kRowsInFlight / 2 : kRowsInFlight;  // More channels' sums need the registers.
  F activations[V];
  LoadActivations<T>(args, activations);
  Terms sums[V] = {};
  ForEachRows<T, V, U, Walk::kBackwards>(args, [&](const auto& rows) {
    Pack<T, V> dy[U], x[U], skip[U];
    rows.Load(args.dy, dy);
    rows.Load(args.x, x);
    if constexpr (kAddsSkip) rows.Load(args.skip, skip);
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (!rows.Has(u)) break;
      A dx[V];
#pragma unroll
      for (int v = 0; v < V; ++v) {
        Terms terms;
        dx[v] = activations[v].OperandGradients(x[u][v], dy[u][v], terms.fields + 1);
        if constexpr (kAddsSkip) dx[v] += skip[u][v];
        terms.fields[0] = dx[v];
        sums[v].Merge(terms);
      }
      rows.Store(u, dx);
    }
  });
  WriteChannelParts(args, sums);
}

}  // namespace jcc
