// Max pooling whose gradient all of a window's largest values share, as reduce_max has it.
#pragma once

#include "kernels/common/math.cuh"
#include "kernels/pool/gather.cuh"
#include "kernels/pool/winners.cuh"

namespace jcc {

// A `Contest` that sets a bit for each tap that equals the best. None equals a NaN.
template <typename T, int V>
class Ties : public Leaders<T, V> {
  using Leaders<T, V>::best_, Leaders<T, V>::taps_;

 public:
  __device__ void Enter(const Pack<T, V>& values, int tap) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const auto best = best_[v] >= values[v] || best_[v] != best_[v] ? best_[v] : values[v];
      taps_[v] = (best_[v] == best ? taps_[v] : 0) | (values[v] == best ? 1 << tap : 0);
      best_[v] = best;
    }
  }
};

// The windows cover each pixel once, so a thread reads one output and writes its whole window.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks + 1)
    SharedMaxPoolBackwardKernel(const __grid_constant__ Gather<false> p) {
  using A = Accumulator<T>;
  p.ForEachBox<V>([&](const Box& box, int64_t source) {
    const auto dy = Pack<T, V>::Load(static_cast<const T*>(p.args.in) + source);
    const auto winners = *reinterpret_cast<const Winners<V>*>(p.args.winners + source);
    A shares[V];
#pragma unroll
    for (int v = 0; v < V; ++v) shares[v] = Divide(dy[v], static_cast<A>(__popc(winners[v])));
    p.ForEachPixel<V, 2>(
        box, [](int64_t target) { return target; },
        [&](int64_t target, int d, int h, int w) {
          const int tap = p.Tap({d, h, w}, box.at);
          A dx[V];
#pragma unroll
          for (int v = 0; v < V; ++v) dx[v] = winners[v] >> tap & 1 ? shares[v] : A{0};
          Pack<T, V>::Round(dx).Store(static_cast<T*>(p.args.out) + target);
        });
  });
}

}  // namespace jcc
