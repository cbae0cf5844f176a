// The products of hopper/wgmma.cuh for every other GPU from sm80 on. Each warp loads the tiles and multiplies
// its own 16 rows, so the sums lie in the same threads. A product is complete when its call returns.
#pragma once

#include "kernels/ampere/instructions.cuh"

namespace jcc {

class Operand {
 public:
  template <typename... Layout>
  __device__ explicit Operand(const Layout&... layout) : layout_(layout...) {}

  __device__ Operand In(const void* tile) const { return Moved(SharedAddress(tile)); }
  __device__ Operand At(uint32_t pieces) const { return Moved(pieces * kPieceBytes); }

  // The 16 terms of the product's 16 rows or columns from `first` on.
  template <bool kRowPerTerm, bool kIsLeft>
  __device__ __forceinline__ uint4 Load(int first) const {
    const int lane = threadIdx.x % 32, row_bytes = layout_.RowBytes();
    const int half = kIsLeft ? lane / 8 % 2 : lane / 16, half_of_terms = kIsLeft ? lane / 16 : lane / 8 % 2;
    uint32_t offset = lane % 8 * row_bytes;
    if constexpr (kRowPerTerm) {
      const int byte = first * kOperandBytes;
      offset += half_of_terms * layout_.GroupBytes() + half * kPieceBytes;
      offset += (byte >> (__ffs(row_bytes) - 1)) * layout_.PanelBytes() + (byte & (row_bytes - 1));
    } else {
      offset += (first / 8 + half) * layout_.GroupBytes() + half_of_terms * kPieceBytes;
    }
    return LoadMatrices<kRowPerTerm>(Swizzled(address_ + offset, row_bytes));
  }

 private:
  __device__ Operand Moved(uint32_t bytes) const {
    Operand moved = *this;
    moved.address_ += bytes;
    return moved;
  }

  TileLayout layout_;
  uint32_t address_ = 0;
};

__device__ inline int FirstRowOfWarp() { return threadIdx.x / 32 % 4 * 16; }

// Several left sides in registers, which share the loads of the right one.
template <typename T, bool kRightRowPerTerm, int kSheets, int kCount>
__device__ __forceinline__ void MultiplyLoaded(float (*sums)[kCount], const uint4 (&lefts)[kSheets],
                                               const Operand& right) {
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    const uint4 columns = right.Load<kRightRowPerTerm, false>(2 * i);
#pragma unroll
    for (int sheet = 0; sheet < kSheets; ++sheet) {
      MultiplyAddInWarp<T>(sums[sheet] + i, lefts[sheet], columns.x, columns.y);
      if (i + 4 < kCount) MultiplyAddInWarp<T>(sums[sheet] + i + 4, lefts[sheet], columns.z, columns.w);
    }
  }
}

template <typename T, bool kLeftRowPerTerm, bool kRightRowPerTerm, int kCount>
__device__ __forceinline__ void MultiplyAdd(float (&sums)[kCount], const Operand& left,
                                            const Operand& right) {
  const uint4 rows[] = {left.Load<kLeftRowPerTerm, true>(FirstRowOfWarp())};
  MultiplyLoaded<T, kRightRowPerTerm>(&sums, rows, right);
}

template <typename T, int kCount>
__device__ __forceinline__ void MultiplyAdd(float (&sums)[kCount], const uint4& left, const Operand& right) {
  const uint4 rows[] = {left};
  MultiplyLoaded<T, false>(&sums, rows, right);
}

template <typename T, int kSheets, int kCount>
__device__ __forceinline__ void MultiplySheets(float (&sums)[kSheets][kCount], const Operand& left,
                                               uint32_t start, int sheet_pieces, const Operand& right) {
  uint4 rows[kSheets];
#pragma unroll
  for (int sheet = 0; sheet < kSheets; ++sheet)
    rows[sheet] = left.At(start + sheet * sheet_pieces).Load<false, true>(FirstRowOfWarp());
  MultiplyLoaded<T, false>(sums, rows, right);
}

// Nothing here runs behind the program's back, so these have nothing to order.
__device__ inline void PublishShared() {}
__device__ inline void BeginProducts() {}
__device__ inline void EndProducts() {}
template <int kInFlight>
__device__ void AwaitProducts() {}
template <typename Sums>
__device__ void Pin(Sums&) {}

// A warpgroup keeps the registers that it starts with.
template <int kRegisters>
__device__ void ShrinkRegistersTo() {}
template <int kRegisters>
__device__ void GrowRegistersTo() {}

}  // namespace jcc
