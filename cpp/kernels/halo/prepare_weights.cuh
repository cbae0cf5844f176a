// Writes a kernel as PreparedWeights. A block has 16 channels, and each of its warps a square at a time.
#pragma once

#include "kernels/float32/scaling.cuh"

namespace jcc {

// A thread's part of a square. Value i is of channel i / 2 % 2, and of term i / 4 * 8 + i % 2.
struct SquarePiece {
  static constexpr int kValues = 8;
  float values[kValues];

  static __device__ int ChannelOf(int i) { return i / 2 % 2; }
};

template <typename T>
__device__ __forceinline__ SquarePiece LoadSquare(const PatchSchedule& s, const T* kernel, int side) {
  const int index = side / s.stacked;
  int first = 0, step = 0;
  while (s.steps[step].products_end * s.chunks <= index) first = s.steps[step++].products_end;
  const int count = s.steps[step].products_end - first, in_step = index - first * s.chunks;
  const PatchSchedule::Product product = s.products[first + in_step % count];
  const int tap = s.TapOf(product, side % s.stacked), lane = threadIdx.x % 32;
  const int first_term = in_step / count * s.window.channels + product.term + lane % 4 * 2;
  const int first_channel = blockIdx.x * kSquareSide + lane / 4 * 2;
  const T* first_weight = kernel + s.WeightAt(tap, blockIdx.y, first_term, first_channel);
  const int term_stride = s.WeightAt(0, 0, 1, 0), channel_stride = s.WeightAt(0, 0, 0, 1);
  SquarePiece piece;
#pragma unroll
  for (int i = 0; i < SquarePiece::kValues; ++i) {
    const int term = i / 4 * 8 + i % 2, channel = SquarePiece::ChannelOf(i);
    const bool is_real =
        (first_term + term < s.ChannelsRead()) & (first_channel + channel < s.ChannelsWritten());
    piece.values[i] =
        is_real ? static_cast<float>(first_weight[term * term_stride + channel * channel_stride]) : 0;
  }
  return piece;
}

// Merges each thread's two values with all others of the same channels, in a fixed order.
template <typename Merge>
__device__ __forceinline__ void MergeChannels(float (&values)[2], Merge merge) {
  constexpr int kWarps = PrepareWeightsParams::kWarps;
  __shared__ float of_warps[kWarps][kSquareSide];
  auto over_quad = [&](float value) {
    value = merge(value, __shfl_xor_sync(~0u, value, 1));
    return merge(value, __shfl_xor_sync(~0u, value, 2));
  };
  const int channel = threadIdx.x % 32 / 4 * 2;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const float of_warp = over_quad(values[k]);
    if (threadIdx.x % 4 == 0) of_warps[threadIdx.x / 32][channel + k] = of_warp;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp += 4)
      total = merge(total, of_warps[warp + threadIdx.x % 4][channel + k]);
    values[k] = over_quad(total);
  }
}

// The scales of a thread's two channels of float32 weights, and what those do to the error of a sum.
class WeightScales {
 public:
  __device__ void See(const SquarePiece& piece) {
#pragma unroll
    for (int i = 0; i < SquarePiece::kValues; ++i) {
      float& largest = largest_[SquarePiece::ChannelOf(i)];
      largest = fmaxf(largest, fabsf(piece.values[i]));
    }
  }

  // Leaves what the block has seen for the other shares.
  __device__ void Publish(float* of_share) {
    MergeLargest();
    if (threadIdx.x < 32 && threadIdx.x % 4 < 2)
      of_share[FirstChannel() + threadIdx.x % 4] = threadIdx.x % 4 ? largest_[1] : largest_[0];
  }

  __device__ void Recall(const float* of_shares, int shares) {
    for (int share = threadIdx.x / 32; share < shares; share += PrepareWeightsParams::kWarps) {
#pragma unroll
      for (int k = 0; k < 2; ++k)
        largest_[k] = fmaxf(largest_[k], of_shares[share * kSquareSide + FirstChannel() + k]);
    }
  }

  __device__ void Choose() {
    MergeLargest();
#pragma unroll
    for (int k = 0; k < 2; ++k) scales_[k] = ScaleFor(fmaxf(largest_[k], kLeastLargest));
  }

  // A faint weight does not become zero, so it still passes an infinity on.
  __device__ void Apply(SquarePiece& piece) {
#pragma unroll
    for (int i = 0; i < SquarePiece::kValues; ++i) {
      const int k = SquarePiece::ChannelOf(i);
      const float weight = piece.values[i], size = fabsf(weight * scales_[k]);
      const bool is_faint = weight != 0 && size < kLeastNormalHalf;
      piece.values[i] = copysignf(is_faint ? fmaxf(size, kLeastHalf) : size, weight);
      sizes_[k] += size;
      faint_[k] += is_faint;
    }
  }

  // At a floor, the worst that faint values can do is one rounding of TF32.
  __device__ void Write(const PreparedWeights& prepared, int block) {
    constexpr float kRounding = 0x1p-11f;
    MergeChannels(sizes_, [](float a, float b) { return a + b; });
    MergeChannels(faint_, [](float a, float b) { return a + b; });
    if (threadIdx.x >= 32) return;
    auto highest = [](float a, float b) {
      return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(fmaxf(0, fmaxf(a, b)))));
    };
    Floors floors{highest(sizes_[0], sizes_[1]) * (kLeastHalf / 2 / kRounding),
                  highest(faint_[0], faint_[1]) * (kLeastHalf * kLargestHalf / kRounding)};
    if (highest(largest_[0], largest_[1]) > kMostLargest) floors.with_faint_weights = Infinity<float>();
    if (threadIdx.x == 0) prepared.floors[block * gridDim.z + blockIdx.z] = floors;
    if (blockIdx.z == 0 && threadIdx.x % 4 < 2)
      prepared.factors[block * kSquareSide + FirstChannel() + threadIdx.x % 4] =
          Reciprocal(threadIdx.x % 4 ? scales_[1] : scales_[0]);
  }

 private:
  static __device__ int FirstChannel() { return threadIdx.x % 32 / 4 * 2; }

  __device__ void MergeLargest() {
    MergeChannels(largest_, [](float a, float b) { return fmaxf(a, b); });
  }

  // Beyond these, a sum times its factor could leave float32's range before the input's scale brings it back.
  static constexpr float kLeastLargest = 0x1p-80f, kMostLargest = 0x1p90f;

  float largest_[2] = {}, scales_[2], sizes_[2] = {}, faint_[2] = {};
};

// The grid's third dimension shares the sides.
template <typename T, typename Use>
__device__ __forceinline__ void ForEachPiece(const PrepareWeightsParams& p, Use use) {
  constexpr int kWarps = PrepareWeightsParams::kWarps;
  const PatchSchedule& s = p.schedule;
  p.kernel.Visit<T>([&](const auto* kernel) {
#pragma unroll 2
    for (int side = blockIdx.z * kWarps + threadIdx.x / 32; side < s.Sides(); side += gridDim.z * kWarps)
      use(side, LoadSquare(s, kernel, side));
  });
}

__device__ inline int BlockOfChannels() { return blockIdx.y * gridDim.x + blockIdx.x; }

// Comes first where several blocks share float32 weights, since they must agree on the scales.
template <typename T>
__global__ void __launch_bounds__(PrepareWeightsParams::kThreads)
    MeasureWeightsKernel(const __grid_constant__ PrepareWeightsParams p) {
  LetNextKernelStart();
  WeightScales scales;
  ForEachPiece<T>(p, [&](int, const SquarePiece& piece) { scales.See(piece); });
  scales.Publish(p.largest + (BlockOfChannels() * gridDim.z + blockIdx.z) * kSquareSide);
}

template <typename Types>
__global__ void __launch_bounds__(PrepareWeightsParams::kThreads)
    PrepareWeightsKernel(const __grid_constant__ PrepareWeightsParams p) {
  using Piece = Pack<typename Types::Operand, SquarePiece::kValues>;
  using T = typename Types::Stored;
  LetNextKernelStart();
  const int block = BlockOfChannels();
  WeightScales scales;
  if constexpr (kConverts<Types>) {
    if (gridDim.z > 1) {
      AwaitEarlierKernel();
      scales.Recall(p.largest + block * gridDim.z * kSquareSide, gridDim.z);
    } else {
      ForEachPiece<T>(p, [&](int, const SquarePiece& piece) { scales.See(piece); });
    }
    scales.Choose();
  }
  Piece* pieces =
      static_cast<Piece*>(p.prepared.squares) + int64_t{block} * p.schedule.Sides() * 32 + threadIdx.x % 32;
  ForEachPiece<T>(p, [&](int side, SquarePiece piece) {
    if constexpr (kConverts<Types>) scales.Apply(piece);
    pieces[side * 32] = Piece::Round(piece.values);
  });
  if constexpr (kConverts<Types>) scales.Write(p.prepared, block);
}

}  // namespace jcc
