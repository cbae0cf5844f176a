// Adds up the blocks' parts of wgrad and of the bias's gradient, in a fixed order.
#include "kernels/common/reduce.cuh"
#include "kernels/halo/halo.h"

namespace jcc {
namespace {

// A thread has adjacent sums, and a block's rows of threads share the parts.
constexpr int kMergedAtOnce = 4, kMostRows = 16;
constexpr int kInFlight = 9;  // With so many rows, one turn takes a part from each core of an H100.

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    MergeFilterKernel(const HaloFilterArgs args, int parts, int64_t part_size, int64_t weights) {
  using Floats = Pack<float, kMergedAtOnce>;
  const int64_t column = FirstColumn<kMergedAtOnce>();
  const bool is_real = column < (args.dy_sums ? part_size : weights);
  Sums<float, kMergedAtOnce> total[1] = {};
  for (int first = threadIdx.y; first < parts; first += kInFlight * blockDim.y) {
    Floats loaded[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int part = first + u * blockDim.y;
      loaded[u] = Floats::LoadOrZero(is_real && part < parts, args.workspace + part * part_size + column);
    }
#pragma unroll
    for (const Floats& one : loaded) total[0].Merge({{one[0], one[1], one[2], one[3]}});
  }
  MergeRows<kBlockThreads>(total);
  if (threadIdx.y > 0 || !is_real) return;
  if (column >= weights) {
    Floats::Round(total[0].fields).Store(args.dy_sums + (column - weights));
  } else if (args.wide) {
    Floats::Round(total[0].fields).Store(static_cast<float*>(args.dw) + column);
  } else {
    Pack<T, kMergedAtOnce>::Round(total[0].fields).Store(static_cast<T*>(args.dw) + column);
  }
}

}  // namespace

cudaError_t MergeFilterParts(cudaStream_t stream, const FilterSchedule& s, const HaloFilterArgs& args) {
  int rows = 1;
  while (rows * kInFlight < s.blocks && rows < kMostRows) rows *= 2;
  const dim3 block(kBlockThreads / rows, rows);
  return ForHalfType(s.shape.type, [&](auto element) {
    MergeFilterKernel<decltype(element)>
        <<<CeilDiv(s.PartSize(), block.x * kMergedAtOnce), block, 0, stream>>>(args, s.blocks, s.PartSize(),
                                                                               s.Weights());
    return cudaGetLastError();
  });
}

}  // namespace jcc
