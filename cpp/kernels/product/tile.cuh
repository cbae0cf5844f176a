// A block's tile of a matrix product with several left sides, up to its epilogue.
#pragma once

#include "kernels/hopper/wgmma.cuh"
#include "kernels/product/args.h"

namespace jcc {

// With `kTransposed`, the matrix has a row for each column of the product.
template <typename T, int kPanels, bool kTransposed>
class ProductTile {
 public:
  int top, left;

  // Starts the first fetches.
  __device__ explicit ProductTile(const ProductParams& p) : p_(p) {
    // Blocks that share their rows run together, so the L2 cache serves all but the first.
    const uint32_t across = (p.args.columns + kPanels * kPanel - 1) / (kPanels * kPanel);
    top = blockIdx.x / across * kProductTileRows;
    left = blockIdx.x % across * kPanels * kPanel;
    if (threadIdx.x) return;
    for (int i = 0; i <= kOfResidual; ++i) Arrived(i).Initialise();
    PublishShared();
    for (int i = 0; i < p.stages; ++i) FetchNext(i);
    if (!p.args.residual) return;
    Expect(Arrived(kOfResidual), kPanels * kTallBytes);
    for (int i = 0; i < kPanels; ++i)
      FetchTile(Arrived(kOfResidual), Result(i), p.residual, left + i * kPanel, top);
  }

  // Every thread must call it.
  __device__ __forceinline__ void Multiply(float (&sums)[kPanels][32]) {
    __syncthreads();
    const int first_row = Warpgroup() * kProductTileRows / 2;
#pragma unroll
    for (auto& panel : sums) Pin(panel);
#pragma unroll 1
    for (int step = 0, now = 0, last = 0, round = 0; step < p_.steps; ++step) {
      Arrived(now).Wait(round);
      const Operand side = Operand(kPanelRowBytes).In(Stage(now) + first_row * kPanelRowBytes);
      const Operand matrix = Operand(kPanelRowBytes).In(Stage(now) + kTallBytes);
      BeginProducts();
#pragma unroll
      for (int term = 0; term < kPanel; term += kTermsPerProduct) {
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          const int bytes = i * kSquareBytes + term * (kTransposed ? kOperandBytes : kPanelRowBytes);
          MultiplyAdd<T, false, !kTransposed>(sums[i], side.At(term / 8), matrix.At(bytes / 16));
        }
      }
      EndProducts();
      AwaitProducts<1>();
      if (step > 0 && step - 1 + p_.stages < p_.steps) {
        __syncthreads();  // Both warpgroups are done with the last step's stage.
        if (threadIdx.x == 0) FetchNext(last);
      }
      last = now++;
      if (now == p_.stages) now = 0, ++round;
    }
    AwaitProducts<0>();
#pragma unroll
    for (auto& panel : sums) Pin(panel);
    __syncthreads();
    if (p_.args.residual) Arrived(kOfResidual).Wait(0);
  }

  // Of a thread's sum i, within its panel.
  static __device__ int Column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  __device__ __forceinline__ void AddResidual(int panel, float (&sums)[32]) const {
    if (!p_.args.residual) return;
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const Pair residual = PairOf(panel, i);
      sums[i] += residual[0];
      sums[i + 1] += residual[1];
    }
  }

  // Leaves the sums in shared memory, where the residual was.
  __device__ __forceinline__ void Round(int panel, const float (&sums)[32]) const {
#pragma unroll
    for (int i = 0; i < 32; i += 2) PairOf(panel, i) = Pair::Round({sums[i], sums[i + 1]});
  }

  __device__ uint8_t* Result(int panel, int row = 0, int column = 0) const {
    return AlignedSharedMemory() + p_.result_offset + panel * kTallBytes +
           Swizzled(row * kPanelRowBytes + column * kOperandBytes, kPanelRowBytes);
  }

 private:
  using Pair = Pack<T, 2>;
  static constexpr int kOfResidual = kMostProductStages;

  static __device__ Arrival& Arrived(int index) {
    __shared__ Arrival arrivals[kOfResidual + 1];
    return arrivals[index];
  }

  static __device__ uint8_t* Stage(int index) { return AlignedSharedMemory() + index * StageBytes(kPanels); }

  __device__ Pair& PairOf(int panel, int i) const {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    return *reinterpret_cast<Pair*>(Result(panel, row, Column(i)));
  }

  // Goes through the terms a panel at a time. A side's last panel is filled up with zeros.
  __device__ void FetchNext(int stage) {
    Arrival& arrival = Arrived(stage);
    Expect(arrival, StageBytes(kPanels));
    FetchTile(arrival, Stage(stage), p_.sides[side_], term_, top);
    for (int i = 0; i < kPanels; ++i) {
      const int column = left + i * kPanel, term = terms_before_ + term_;
      FetchTile(arrival, Stage(stage) + kTallBytes + i * kSquareBytes, p_.matrix, kTransposed ? term : column,
                kTransposed ? column : term);
    }
    term_ += kPanel;
    if (term_ >= p_.args.sides[side_].width) {
      terms_before_ += p_.args.sides[side_++].width;
      term_ = 0;
    }
  }

  const ProductParams& p_;
  int side_ = 0, term_ = 0, terms_before_ = 0;
};

}  // namespace jcc
