// The slice of the kernel that a block of fprop or dgrad keeps in shared memory.
#pragma once

#include "kernels/halo/patch.cuh"

namespace jcc {

// A warp stores an 8 by 8 matrix for each word, transposed. Lane 8 * i + j says where row j of matrix i goes.
template <int kCount>
__device__ void StoreTransposed(const void* row, const uint32_t (&words)[kCount]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kCount == 4) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(SharedAddress(row)),
                 "r"(words[0]), "r"(words[1])
                 : "memory");
  }
#else
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    uint32_t word;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(word) : "r"(words[i]));
    const uint32_t place =
        __shfl_sync(~0u, SharedAddress(row), 8 * i + threadIdx.x % 32 / 4) + threadIdx.x % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(place), "r"(word) : "memory");
  }
#endif
}

// Writes each product's right side with a row for each column. A warp moves 16 terms of a span at a time, in
// two pieces for each thread. In global memory a piece is adjacent terms for dgrad, but adjacent channels for
// fprop.
template <typename S, int kStacked, typename Stored>
__device__ void LoadWeights(const DataSchedule& s, const Slice& slice, const Stored* kernel,
                            uint8_t* weights) {
  using T = typename S::Types::Operand;
  using Piece = Pack<Stored, S::kLength>;
  constexpr int kInFlight = 6 * sizeof(T) / sizeof(Stored), kPiecesPerColumn = kTermsPerProduct / S::kLength;
  const int lane = threadIdx.x % 32;
  const int count = s.product_count * kStacked * S::kSpans, warp = Warpgroup() * 4 + WarpInGroup();
  // A warp keeps to one span, so each thread to its place in a product.
  static_assert(S::kWarps % S::kSpans == 0);
  const int span = warp % S::kSpans;
  int terms[2], channels[2], places[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int piece = half * 32 + lane;
    terms[half] = s.transposed ? piece % kPiecesPerColumn * S::kLength : piece / 4;
    channels[half] = s.transposed ? span * S::kSpanWidth + piece / kPiecesPerColumn : S::Channel(span);
    // The transposition itself shuffles the columns as ColumnOf does.
    const int column =
        s.transposed ? S::ColumnOf(channels[half]) : span * S::kSpanWidth + lane % S::kSpanWidth;
    places[half] =
        Swizzled(column * kColumnBytes + (s.transposed ? terms[half] : half * 8) * sizeof(T), kColumnBytes);
  }
  for (int first = warp; first < count; first += kInFlight * S::kWarps) {
    Piece pieces[kInFlight][2];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int side = min(first + u * S::kWarps, count - 1) / S::kSpans, layer = side % kStacked;
      const DataSchedule::Product product = s.products[side / kStacked];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int read = product.term + terms[half], written = slice.first + channels[half];
        const int64_t offset = s.WeightAt(s.TapOf(product, layer), slice.group, read, written);
        const bool is_real =
            first + u * S::kWarps < count && read < s.ChannelsRead() && channels[half] < slice.count;
        pieces[u][half] = Piece::LoadOrZero(is_real, kernel + offset);
      }
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (first + u * S::kWarps >= count) break;
      uint8_t* side = weights + (first + u * S::kWarps) / S::kSpans * S::kWidth * kColumnBytes;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto rounded = Pack<T, S::kLength>::Round(pieces[u][half]);
        if (s.transposed) {
          rounded.Store(reinterpret_cast<T*>(side + places[half]));
        } else {
          StoreTransposed(side + places[half], rounded.words);
        }
      }
    }
  }
}

// The same from prepared weights. A thread's piece has two terms of two channels, and those 8 terms on.
template <typename S>
__device__ void LoadPreparedWeights(const DataSchedule& s, const PreparedWeights& prepared,
                                    uint8_t* weights) {
  constexpr int kSquares = S::kWidth / kSquareSide;
  const int lane = threadIdx.x % 32, count = kSquares * s.Sides();
  const uint4* pieces = static_cast<const uint4*>(prepared.squares) + int64_t{blockIdx.y} * count * 32 + lane;
#pragma unroll 4
  for (int i = threadIdx.x / 32; i < count; i += S::kWarps) {
    const int square = i % kSquares, side = i / kSquares;
    const uint4 piece = pieces[(square * s.Sides() + side) * 32];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int column = side * S::kWidth + S::ColumnOf(square * kSquareSide + lane / 4 * 2 + word % 2);
      const int offset = column * kColumnBytes + word / 2 * kPieceBytes + lane % 4 * sizeof(uint32_t);
      *reinterpret_cast<uint32_t*>(weights + Swizzled(offset, kColumnBytes)) = (&piece.x)[word];
    }
  }
}

}  // namespace jcc
