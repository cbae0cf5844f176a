// A matrix product whose left side is g, x and x again, side by side. Its terms nearly cancel, so they must
// meet in one float32 sum, and cuDNN has no product with two left sides.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/product/args.h"

namespace jcc {

using T = BFloat16;

template <int kColumns>
struct Stage {
  T left[kGramRows][kGramDepth + kPieceChannels];
  T right[kGramDepth][kColumns + kPieceChannels];
};

__device__ void CopyPiece(T* target, const T* array, int64_t offset, bool exists) {
  CopyPiece(target, array + (exists ? offset : 0), exists);
}

// Starts to copy the operands of one step. Each of the three left sides begins a new step.
template <int kColumns>
__device__ void Fetch(const GramBackwardArgs& args, int step, int64_t top, int left, Stage<kColumns>& stage) {
  const int steps_of_g = CeilDiv(args.channels_out, kGramDepth),
            steps_of_x = CeilDiv(args.channels_in, kGramDepth);
  const bool in_g = step < steps_of_g, repeats = step >= steps_of_g + steps_of_x;
  const T* data = static_cast<const T*>(in_g ? args.g : args.x);
  const int width = in_g ? args.channels_out : args.channels_in;
  const int first = (in_g ? step : step - steps_of_g - repeats * steps_of_x) * kGramDepth;
  const int rows_above = in_g ? 0 : args.channels_out + repeats * args.channels_in;
#pragma unroll
  for (int turn = 0; turn < kGramRows * kGramDepth / kPieceChannels / kBlockThreads; ++turn) {
    const int element = (turn * kBlockThreads + threadIdx.x) * kPieceChannels, row = element / kGramDepth,
              k = element % kGramDepth;
    CopyPiece(&stage.left[row][k], data, (top + row) * width + first + k,
              top + row < args.rows && first + k < width);
  }
#pragma unroll
  for (int turn = 0; turn < kGramDepth * kColumns / kPieceChannels / kBlockThreads; ++turn) {
    const int element = (turn * kBlockThreads + threadIdx.x) * kPieceChannels, k = element / kColumns,
              column = element % kColumns;
    CopyPiece(&stage.right[k][column], static_cast<const T*>(args.matrix),
              int64_t{rows_above + first + k} * args.channels_in + left + column,
              first + k < width && left + column < args.channels_in);
  }
}

// Adds one step to a warp's sums, which are tiles of 16 by 8.
template <int kColumns>
__device__ __forceinline__ void Multiply(const Stage<kColumns>& stage, int top, int left,
                                         float (&sums)[2][kColumns / 16][4]) {
  const int down = threadIdx.x % 16, across = threadIdx.x % 32 / 16 * 8;
#pragma unroll
  for (int k = 0; k < kGramDepth; k += 16) {
    uint4 rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows[i] = LoadMatrices<false>(SharedAddress(&stage.left[top + 16 * i + down][k + across]));
#pragma unroll
    for (int pair = 0; pair < kColumns / 32; ++pair) {
      const uint4 columns =
          LoadMatrices<true>(SharedAddress(&stage.right[k + down][left + 16 * pair + across]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        MultiplyAddInWarp<T>(sums[i][2 * pair], rows[i], columns.x, columns.y);
        MultiplyAddInWarp<T>(sums[i][2 * pair + 1], rows[i], columns.z, columns.w);
      }
    }
  }
}

template <int kColumns>
__device__ __forceinline__ void MakeTile(const GramBackwardArgs& args, Stage<kColumns>* stages) {
  // Blocks that share their rows run together, so the L2 cache serves all but the first.
  const int tiles_across = CeilDiv(args.channels_in, kColumns), left = blockIdx.x % tiles_across * kColumns;
  const int64_t top = int64_t{blockIdx.x / tiles_across} * kGramRows;
  const int warp = threadIdx.x / 32, warp_top = warp / 2 * 32, warp_left = warp % 2 * (kColumns / 2);
  const int steps = CeilDiv(args.channels_out, kGramDepth) + 2 * CeilDiv(args.channels_in, kGramDepth);
  auto fetch = [&](int step) {
    if (step < steps) Fetch(args, step, top, left, stages[step % kGramStages]);
    EndCopies();
  };
  float sums[2][kColumns / 16][4] = {};
  for (int step = 0; step < kGramStages - 1; ++step) fetch(step);
  for (int step = 0; step < steps; ++step) {
    AwaitCopies<kGramStages - 2>();
    __syncthreads();  // This step has arrived, and the last one's stage is free.
    fetch(step + kGramStages - 1);
    Multiply(stages[step % kGramStages], warp_top, warp_left, sums);
  }
#pragma unroll
  for (int j = 0; j < kColumns / 16; ++j) {
    const int column = left + warp_left + 8 * j + threadIdx.x % 4 * 2;
    if (column >= args.channels_in) break;
    const auto shift = Pack<float, 2>::Load(args.shift + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t row = top + warp_top + 8 * i + threadIdx.x % 32 / 4;
      const float* pair = &sums[i / 2][j][i % 2 * 2];
      const auto dx = Pack<T, 2>::Round({pair[0] + shift[0], pair[1] + shift[1]});
      if (row < args.rows) dx.Store(static_cast<T*>(args.dx) + row * args.channels_in + column);
    }
  }
}

template <int kColumns>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    GramBackwardKernel(const __grid_constant__ GramBackwardArgs args) {
  static_assert(sizeof(Stage<kColumns>) == GramStageBytes(kColumns));
  extern __shared__ __align__(16) char shared[];
  MakeTile(args, reinterpret_cast<Stage<kColumns>*>(shared));
}

}  // namespace jcc
