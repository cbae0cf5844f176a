// A matrix product whose left side is g, x and x again, side by side. Its terms nearly cancel, so they must
// meet in one float32 sum, and cuDNN has no product with two left sides.
#include "kernels/common/pack.cuh"
#include "kernels/conv/gram_backward.h"

namespace jcc {
namespace {

using T = __nv_bfloat16;

// A block makes kRows by kColumns results, with its warps 4 down and 2 across. Each step sums kDepth terms.
constexpr int kRows = 128, kDepth = 32, kStages = 4, kChunk = kGramChannelMultiple;

// A chunk of padding in each row spreads the rows over the banks.
template <int kColumns>
struct Stage {
  T left[kRows][kDepth + kChunk];
  T right[kDepth][kColumns + kChunk];
};

#if __CUDA_ARCH__ >= 800

__device__ uint32_t SharedAddress(const T* data) { return __cvta_generic_to_shared(data); }

// Starts to copy a chunk, or to write zeros if it does not exist.
__device__ void CopyChunk(T* target, const T* array, int64_t offset, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(target)),
               "l"(array + (exists ? offset : 0)), "r"(exists ? 16 : 0));
}

// Starts to copy the operands of one step. Each of the three left sides begins a new step.
template <int kColumns>
__device__ void Fetch(const GramBackwardArgs& args, int step, int64_t top, int left, Stage<kColumns>& stage) {
  const int steps_of_g = CeilDiv(args.channels_out, kDepth), steps_of_x = CeilDiv(args.channels_in, kDepth);
  const bool in_g = step < steps_of_g, repeats = step >= steps_of_g + steps_of_x;
  const T* data = static_cast<const T*>(in_g ? args.g : args.x);
  const int width = in_g ? args.channels_out : args.channels_in;
  const int first = (in_g ? step : step - steps_of_g - repeats * steps_of_x) * kDepth;
  const int rows_above = in_g ? 0 : args.channels_out + repeats * args.channels_in;
#pragma unroll
  for (int turn = 0; turn < kRows * kDepth / kChunk / kBlockThreads; ++turn) {
    const int element = (turn * kBlockThreads + threadIdx.x) * kChunk, row = element / kDepth,
              k = element % kDepth;
    CopyChunk(&stage.left[row][k], data, (top + row) * width + first + k,
              top + row < args.rows && first + k < width);
  }
#pragma unroll
  for (int turn = 0; turn < kDepth * kColumns / kChunk / kBlockThreads; ++turn) {
    const int element = (turn * kBlockThreads + threadIdx.x) * kChunk, k = element / kColumns,
              column = element % kColumns;
    CopyChunk(&stage.right[k][column], static_cast<const T*>(args.matrix),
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
  for (int k = 0; k < kDepth; k += 16) {
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[i][0]), "=r"(a[i][1]), "=r"(a[i][2]), "=r"(a[i][3])
                   : "r"(SharedAddress(&stage.left[top + 16 * i + down][k + across])));
    }
#pragma unroll
    for (int pair = 0; pair < kColumns / 32; ++pair) {
      uint32_t b[2][2];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[0][0]), "=r"(b[0][1]), "=r"(b[1][0]), "=r"(b[1][1])
                   : "r"(SharedAddress(&stage.right[k + down][left + 16 * pair + across])));
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        const int i = tile / 2, j = tile % 2;
        float (&c)[4] = sums[i][2 * pair + j];
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
            "{%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3]), "r"(b[j][0]), "r"(b[j][1]));
      }
    }
  }
}

template <int kColumns>
__device__ __forceinline__ void MakeTile(const GramBackwardArgs& args, Stage<kColumns>* stages) {
  // Blocks that share their rows run together, so the L2 cache serves all but the first.
  const int tiles_across = CeilDiv(args.channels_in, kColumns), left = blockIdx.x % tiles_across * kColumns;
  const int64_t top = int64_t{blockIdx.x / tiles_across} * kRows;
  const int warp = threadIdx.x / 32, warp_top = warp / 2 * 32, warp_left = warp % 2 * (kColumns / 2);
  const int steps = CeilDiv(args.channels_out, kDepth) + 2 * CeilDiv(args.channels_in, kDepth);
  auto fetch = [&](int step) {
    if (step < steps) Fetch(args, step, top, left, stages[step % kStages]);
    asm volatile("cp.async.commit_group;");
  };
  float sums[2][kColumns / 16][4] = {};
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();  // This step has arrived, and the last one's stage is free.
    fetch(step + kStages - 1);
    Multiply(stages[step % kStages], warp_top, warp_left, sums);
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

#endif

template <int kColumns>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    GramBackwardKernel(const __grid_constant__ GramBackwardArgs args) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) char shared[];
  MakeTile(args, reinterpret_cast<Stage<kColumns>*>(shared));
#else
  __trap();
#endif
}

template <int kColumns>
cudaError_t Launch(cudaStream_t stream, const GramBackwardArgs& args) {
  constexpr int kBytes = kStages * sizeof(Stage<kColumns>);
  const auto kernel = GramBackwardKernel<kColumns>;
  if (const cudaError_t error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes)) {
    return error;
  }
  kernel<<<CeilDiv(args.rows, kRows) * CeilDiv(args.channels_in, kColumns), kBlockThreads, kBytes, stream>>>(
      args);
  return cudaGetLastError();
}

}  // namespace

cudaError_t GramBackward(cudaStream_t stream, const GramBackwardArgs& args) {
  return args.channels_in <= 64 ? Launch<64>(stream, args) : Launch<128>(stream, args);
}

}  // namespace jcc
