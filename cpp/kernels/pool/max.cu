// Max pooling, alone or after a norm.
#include "kernels/common/activation.cuh"
#include "kernels/norm/norm.h"
#include "kernels/pool/gather.cuh"
#include "kernels/pool/winners.cuh"

namespace jcc {
namespace {

// Pools what `prepare` makes of each pack of x.
template <typename T, int V, typename Prepare>
__device__ __forceinline__ void PoolBox(const Gather<false>& p, const Box& box, int64_t target,
                                        Prepare prepare) {
  Contest<T, V> contest;
  p.ForEachPixel<V, 3>(
      box, [&](int64_t offset) { return Pack<T, V>::Load(static_cast<const T*>(p.args.in) + offset); },
      [&](const Pack<T, V>& loaded, int d, int h, int w) {
        contest.Enter(prepare(loaded), p.Tap({d, h, w}, box.at));
      });
  contest.Best().Store(static_cast<T*>(p.args.out) + target);
  *reinterpret_cast<Winners<V>*>(p.args.winners + target) = contest.Taps();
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

}  // namespace

cudaError_t MaxPool(cudaStream_t stream, const PoolArgs& args) {
  return ForTypeAndWidth<kPoolAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    using T = decltype(element);
    Launch(args.vectors ? NormMaxPoolKernel<T, width()> : MaxPoolKernel<T, width()>, stream, args);
  });
}

}  // namespace jcc
