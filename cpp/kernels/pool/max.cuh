// Max pooling, alone or after a norm.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/pool/gather.cuh"
#include "kernels/pool/ties.cuh"
#include "kernels/pool/winners.cuh"

namespace jcc {

// Pools what `prepare` makes of each pack of x. `Rule` is a `Contest`, or `Ties`.
template <typename T, int V, typename Rule, bool kBiased = false, typename Prepare>
__device__ __forceinline__ void PoolBox(const Gather<false>& p, const Box& box, int64_t target,
                                        Prepare prepare) {
  Rule contest;
  p.ForEachPixel<V, 3>(
      box, [&](int64_t offset) { return Pack<T, V>::Load(static_cast<const T*>(p.args.in) + offset); },
      [&](const Pack<T, V>& loaded, int d, int h, int w) {
        contest.Enter(prepare(loaded), p.Tap({d, h, w}, box.at));
      });
  Pack<T, V> best = contest.Best();
  if constexpr (kBiased) {
    using A = Accumulator<T>;
    const auto bias = Pack<A, V>::Load(static_cast<const A*>(p.args.bias) + FirstColumn<V>());
    best = best.Map([&](A y, int v) { return y + bias[v]; });
  }
  best.Store(static_cast<T*>(p.args.out) + target);
  *reinterpret_cast<Winners<V>*>(p.args.winners + target) = contest.Taps();
}

template <typename T, int V, typename Rule, bool kBiased>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks + 1)
    MaxPoolKernel(const __grid_constant__ Gather<false> p) {
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    PoolBox<T, V, Rule, kBiased>(p, box, target, [](const Pack<T, V>& x) { return x; });
  });
}

template <typename T, int V, typename Rule, typename F>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks)
    NormMaxPoolKernel(const __grid_constant__ Gather<false> p) {
  using A = Accumulator<T>;
  const PoolArgs& args = p.args;
  A vectors[kVectorRows][V];
  int loaded_sample = -1;
  const F activation = MakeActivation<F>(args.alpha);
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    if (const int sample = args.per_sample ? box.sample : 0; sample != loaded_sample) {
      const A* first =
          static_cast<const A*>(args.vectors) + int64_t{sample} * args.channels + FirstColumn<V>();
      const int64_t row = int64_t{args.per_sample ? args.batch : 1} * args.channels;
#pragma unroll
      for (int i = 0; i < kVectorRows * V; ++i) vectors[i / V][i % V] = first[i / V * row + i % V];
      loaded_sample = sample;
    }
    PoolBox<T, V, Rule>(p, box, target, [&](const Pack<T, V>& loaded) {
      return loaded.Map([&](A x, int v) {
        return activation.Value(fma(x - vectors[kCenter][v], vectors[kGain][v], vectors[kShift][v]));
      });
    });
  });
}

}  // namespace jcc
