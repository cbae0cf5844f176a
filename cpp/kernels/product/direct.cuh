// A convolution as a matrix product whose operands go from memory straight into registers.
//
// It suits a layer so small that only latency counts, whose warps then share a tile's terms, a narrow 1x1
// layer, also behind a gate, and a stem. A product's terms and columns may stand for any channels. They are
// chosen so that each thread loads and stores adjacent ones.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/common/activation.cuh"
#include "kernels/common/pairs.cuh"
#include "kernels/product/direct_inputs.cuh"

namespace jcc {

// Which of a warp's columns a thread's sums stand for. Four members store adjacent packs, so whole sectors.
template <typename T, int kTiles>
struct DirectColumns {
  static constexpr int kStored = Min(2 * kTiles, kPiece<T>), kLoaded = Min(kTiles, kStored);

  static __device__ int Of(int member, int sum) {
    return (sum / kStored * 4 + member) * kStored + sum % kStored;
  }
};

// A thread's terms of one step. It has a column for each of the warp's tiles.
template <typename T, int kTiles>
struct DirectWeights {
  using Columns = DirectColumns<T, kTiles>;
  using Loaded = Pack<T, Columns::kLoaded>;
  Loaded of_terms[kPiece<T>][kTiles / Columns::kLoaded];

  // `left` is the warp's first column.
  template <bool kHasWholePieces>
  static __device__ __forceinline__ DirectWeights Load(const DirectArgs& args, int term, int left) {
    const int group = threadIdx.x % 32 / 4;
    DirectWeights weights;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += Columns::kLoaded) {
      const int column = left + Columns::Of(group / 2, group % 2 * kTiles + tile);
#pragma unroll
      for (int i = 0; i < kPiece<T>; ++i) {
        weights.of_terms[i][tile / Columns::kLoaded] = Loaded::LoadOrZero(
            term + (kHasWholePieces ? 0 : i) < args.terms && column < args.columns,
            static_cast<const T*>(args.w) + static_cast<uint32_t>((term + i) * args.columns + column));
      }
    }
    return weights;
  }

  __device__ float At(int term, int tile) const {
    return of_terms[term][tile / Columns::kLoaded][tile % Columns::kLoaded];
  }

  // Of a half type, for tiles 2 * pair and 2 * pair + 1.
  __device__ uint32_t Pair(int term, int pair) const { return of_terms[term][0].words[pair]; }
};

// sums[tile][2 * i + j] is of the thread's row i, and is its sum j * kTiles + tile of that row.
template <int kTiles>
__device__ __forceinline__ void MultiplyTf32(const Pack<float, 4> (&x)[kOwnRows],
                                             const DirectWeights<float, kTiles>& w,
                                             float (&sums)[kTiles][2 * kOwnRows]) {
#pragma unroll
  for (int term = 0; term < 4; term += 2) {
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 2) {
      const uint4 rows = {RoundedToTf32(x[i][term]), RoundedToTf32(x[i + 1][term]),
                          RoundedToTf32(x[i][term + 1]), RoundedToTf32(x[i + 1][term + 1])};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        MultiplyAddInWarp<float>(&sums[tile][2 * i], rows, RoundedToTf32(w.At(term, tile)),
                                 RoundedToTf32(w.At(term + 1, tile)));
      }
    }
  }
}

// The same for a half type.
template <typename T, int kTiles>
__device__ __forceinline__ void MultiplyPairs(const Pack<T, kPiece<T>> (&x)[kOwnRows],
                                              const DirectWeights<T, kTiles>& w,
                                              float (&sums)[kTiles][2 * kOwnRows]) {
#pragma unroll
  for (int word = 0; word < kPiece<T> / 2; word += 2) {
#pragma unroll
    for (int pair = 0; pair < kTiles / 2; ++pair) {
      const uint2 early = Transposed(w.Pair(2 * word, pair), w.Pair(2 * word + 1, pair));
      const uint2 late = Transposed(w.Pair(2 * word + 2, pair), w.Pair(2 * word + 3, pair));
#pragma unroll
      for (int i = 0; i < kOwnRows; i += 2) {
        const uint4 rows = {x[i].words[word], x[i + 1].words[word], x[i].words[word + 1],
                            x[i + 1].words[word + 1]};
        MultiplyAddInWarp<T>(&sums[2 * pair][2 * i], rows, early.x, late.x);
        MultiplyAddInWarp<T>(&sums[2 * pair + 1][2 * i], rows, early.y, late.y);
      }
    }
  }
}

// Leaves the totals of row i in share i % kShares. Every thread must call it.
template <int kShares, int kTiles>
__device__ __forceinline__ void AddShares(int share, float (&sums)[kTiles][2 * kOwnRows]) {
  extern __shared__ __align__(16) float2 of_warps[];
  auto place = [&](int warp, int tile, int row) -> float2& {
    return of_warps[((warp * kTiles + tile) * kOwnRows + row) * 32 + threadIdx.x % 32];
  };
  const int warp = threadIdx.x / 32;
#pragma unroll
  for (int i = 0; i < kTiles * kOwnRows; ++i) {
    const float* pair = &sums[i / kOwnRows][i % kOwnRows * 2];
    place(warp, i / kOwnRows, i % kOwnRows) = {pair[0], pair[1]};
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < kOwnRows; ++row) {
    if (row % kShares != share) continue;
#pragma unroll
    for (int i = 0; i < kTiles * (kShares - 1); ++i) {
      const int other = (row + 1 + i / kTiles) % kShares, tile = i % kTiles;
      const float2 pair = place(warp - share + other, tile, row);
      sums[tile][2 * row] += pair.x;
      sums[tile][2 * row + 1] += pair.y;
    }
  }
}

// From sm100 on, a narrow layer takes a few registers more.
template <typename Input>
constexpr int ResidentDirectBlocks(int tiles, int shares) {
  const int blocks = ResidentDirectWarps(Input::kIsNarrow, tiles) / DirectWarps(shares);
  return Input::kIsNarrow && __CUDA_ARCH__ >= 1000 ? blocks - 1 : blocks;
}

template <typename T, typename Input, int kTiles, int kShares, typename F>
__global__ void __launch_bounds__(DirectWarps(kShares) * 32, ResidentDirectBlocks<Input>(kTiles, kShares))
    DirectKernel(const __grid_constant__ DirectArgs args) {
  const int warp = threadIdx.x / 32, share = warp % kShares, group = threadIdx.x % 32 / 4,
            member = threadIdx.x % 4;
  // Warps that share their rows run together, so a cache serves all but the first.
  uint32_t down = blockIdx.x * (DirectWarps(kShares) / kShares) + warp / kShares;
  const int left = args.column_tiles.Take(down) * 8 * kTiles, first_row = down * kDirectRows + group;
  const Input input(args, first_row);
  constexpr int kDepth = kDirectStepBytes / sizeof(T);
  const int own = member * kPiece<T>;
  auto weights_of = [&](int term) {
    return DirectWeights<T, kTiles>::template Load<Input::kHasWholePieces>(args, term, left);
  };

  // In a narrow layer all warps read the same few weights, which need no head start.
  float sums[kTiles][2 * kOwnRows] = {};
  auto next_x = input.Load(share * kDepth + own);
  DirectWeights<T, kTiles> next_w{};
  if (!Input::kIsNarrow) next_w = weights_of(share * kDepth + own);
#pragma unroll 1
  for (int first = share * kDepth; first < args.terms; first += kShares * kDepth) {
    const int term = first + own, next = term + kShares * kDepth;
    auto x = next_x;
    auto w = next_w;
    next_x = input.Load(next);
    input.ApplyGate(term, x);
    if constexpr (Input::kIsNarrow) {
      w = weights_of(term);
    } else {
      next_w = weights_of(next);
    }
    if constexpr (kIsSame<T, float>) {
      MultiplyTf32(x.rows, w, sums);
    } else {
      MultiplyPairs(x.rows, w, sums);
    }
  }
  if constexpr (kShares > 1) AddShares<kShares>(share, sums);

  constexpr int kWidth = DirectColumns<T, kTiles>::kStored;
  using Factors = Pack<float, kWidth>;
#pragma unroll
  for (int start = 0; start < 2 * kTiles; start += kWidth) {
    const int column = left + DirectColumns<T, kTiles>::Of(member, start);
    if (column >= args.columns || share >= kOwnRows) break;
    const Factors scale = Factors::LoadOrZero(args.scale, args.scale + column);
    const Factors bias = Factors::LoadOrZero(args.bias, args.bias + column);
    auto is_own = [&](int i) { return i % kShares == share && first_row + 8 * i < args.rows; };
    auto offset = [&](int i) { return int64_t{first_row + 8 * i} * args.columns + column; };
    Pack<T, kWidth> residuals[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const T* source = static_cast<const T*>(args.residual) + offset(i);
      residuals[i] = Pack<T, kWidth>::LoadOrZero(args.residual && is_own(i), source);
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (!is_own(i)) continue;
      const auto y = residuals[i].Map([&](float residual, int v) {
        const float sum = sums[(start + v) % kTiles][2 * i + (start + v) / kTiles];
        return MakeActivation<F>(args.alpha).Value(fma(sum, args.scale ? scale[v] : 1, bias[v]) + residual);
      });
      y.Store(static_cast<T*>(args.y) + offset(i));
    }
  }
}

}  // namespace jcc
