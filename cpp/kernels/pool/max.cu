// Max pooling, alone or after a norm, and its gradient.
#include <cmath>

#include "kernels/common/activation.cuh"
#include "kernels/norm/norm.h"
#include "kernels/pool/gather.cuh"

namespace jcc {
namespace {

// V taps of one byte each, which move as one access.
template <int V>
struct alignas(V) Winners {
  std::conditional_t<V == 8, uint64_t,
                     std::conditional_t<V == 4, uint32_t, std::conditional_t<V == 2, uint16_t, uint8_t>>>
      bits;

  __device__ int operator[](int v) const { return static_cast<uint32_t>(bits >> 8 * v) & 0xff; }
  __device__ void Set(int v, int tap) { bits |= static_cast<decltype(bits)>(tap) << 8 * v; }
};

// Pools what `prepare` makes of each pack of x.
template <typename T, int V, typename Prepare>
__device__ __forceinline__ void PoolBox(const Gather<false>& p, const Box& box, int64_t target,
                                        Prepare prepare) {
  using A = Accumulator<T>;
  A best[V];
  int taps[V] = {};
#pragma unroll
  for (int v = 0; v < V; ++v) best[v] = -INFINITY;
  p.ForEachPixel<V, 3>(
      box, [&](int64_t offset) { return Pack<T, V>::Load(static_cast<const T*>(p.args.in) + offset); },
      [&](const Pack<T, V>& loaded, int d, int h, int w) {
        const Pack<T, V> values = prepare(loaded);
        const int tap = p.Tap({d, h, w}, box.at);
#pragma unroll
        for (int v = 0; v < V; ++v) {
          // A NaN beats any number, and nothing beats a NaN.
          const bool wins = !(values[v] <= best[v]) && best[v] == best[v];
          best[v] = wins ? values[v] : best[v];
          taps[v] = wins ? tap : taps[v];
        }
      });
  Pack<T, V>::Round(best).Store(static_cast<T*>(p.args.out) + target);
  Winners<V> winners{};
#pragma unroll
  for (int v = 0; v < V; ++v) winners.Set(v, taps[v]);
  *reinterpret_cast<Winners<V>*>(p.args.winners + target) = winners;
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks + 1)
    MaxPoolKernel(const __grid_constant__ Gather<false> p) {
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    PoolBox<T, V>(p, box, target, [](const Pack<T, V>& x) { return x; });
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks)
    NormMaxPoolKernel(const __grid_constant__ Gather<false> p) {
  using A = Accumulator<T>;
  const PoolArgs& args = p.args;
  A vectors[kVectorRows][V];
  int loaded_sample = -1;
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    if (const int sample = args.per_sample ? box.sample : 0; sample != loaded_sample) {
      const A* first =
          static_cast<const A*>(args.vectors) + int64_t{sample} * args.channels + FirstColumn<V>();
      const int64_t row = int64_t{args.per_sample ? args.batch : 1} * args.channels;
#pragma unroll
      for (int i = 0; i < kVectorRows * V; ++i) vectors[i / V][i % V] = first[i / V * row + i % V];
      loaded_sample = sample;
    }
    WithActivation(args.activation.kind, static_cast<A>(args.activation.alpha), [&](auto activation) {
      PoolBox<T, V>(p, box, target, [&](const Pack<T, V>& x) {
        A y[V];
#pragma unroll
        for (int v = 0; v < V; ++v) {
          y[v] = activation.Value(fma(x[v] - vectors[kCenter][v], vectors[kGain][v], vectors[kShift][v]));
        }
        return Pack<T, V>::Round(y);
      });
    });
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks + 1)
    MaxPoolBackwardKernel(const __grid_constant__ Gather<true> p) {
  using A = Accumulator<T>;
  struct Output {
    Pack<T, V> dy;
    Winners<V> winners;
  };
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    A dx[V] = {};
    p.ForEachPixel<V, 2>(
        box,
        [&](int64_t offset) {
          return Output{Pack<T, V>::Load(static_cast<const T*>(p.args.in) + offset),
                        *reinterpret_cast<const Winners<V>*>(p.args.winners + offset)};
        },
        [&](const Output& output, int d, int h, int w) {
          const int tap = p.Tap(box.at, {d, h, w});
#pragma unroll
          for (int v = 0; v < V; ++v) {
            if (output.winners[v] == tap) dx[v] += output.dy[v];
          }
        });
    Pack<T, V>::Round(dx).Store(static_cast<T*>(p.args.out) + target);
  });
}

}  // namespace

cudaError_t MaxPool(cudaStream_t stream, const PoolArgs& args) {
  return ForTypeAndWidth<kPoolAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(args.vectors ? NormMaxPoolKernel<T, width()> : MaxPoolKernel<T, width()>, stream, args);
  });
}

cudaError_t MaxPoolBackward(cudaStream_t stream, const PoolArgs& args) {
  return ForTypeAndWidth<kPoolAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    Launch(MaxPoolBackwardKernel<decltype(element), width()>, stream, args);
  });
}

}  // namespace jcc
