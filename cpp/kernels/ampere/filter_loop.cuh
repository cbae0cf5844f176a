// The main loop of wgrad without wgmma. Fetching and converting cost as many instructions as multiplying
// does, so a block is one warpgroup that does all three in turn, while another shares its SM.
//
// A warp keeps a rectangle of the job's squares, so that each operand that it loads serves several of them.
#pragma once

#include "kernels/halo/filter_supply.cuh"

namespace jcc {

template <typename T, int kRows, int kColumns>
class WarpSquares {
 public:
  float sums[kRows][kColumns * kSquareSums] = {};
  SumsPlace place;
  int first_turn;  // Warps that have the same squares take turns.

  __device__ explicit WarpSquares(const FilterSchedule& s) {
    const int warp = threadIdx.x / 32;
    place = {warp % s.warps.down * kRows * kSquareSide, kSquareSide,
             warp / s.warps.down % s.warps.across * kColumns * kSquareSide};
    first_turn = warp / s.warps.Count();
  }

  // With kSparesRegisters, the compiler cannot keep the addresses from one tile to the next.
  template <bool kSparesRegisters>
  __device__ __forceinline__ void Multiply(const FilterSchedule& s, int stage) {
    SumsPlace own = place;
    if (kSparesRegisters) asm volatile("" : "+r"(own.first_row), "+r"(own.first_column));
    const Operand x = Operand(s.XLayout()).In(AlignedSharedMemory()),
                  dy = Operand(s.DyLayout()).In(AlignedSharedMemory() + s.x.Room());
    // Squares beyond the job's repeat its last ones, and are not written.
    uint32_t rows[kRows], columns[kColumns];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows[i] = x.AddressOf<true, true>(min(own.FirstRow(i), s.Rows() - kSquareSide));
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      columns[i] =
          dy.AddressOf<true, false>(min(own.first_column + i * kSquareSide, s.columns - kSquareSide));
#pragma unroll 2
    for (int turn = first_turn; turn < s.Turns(); turn += s.warps.Sharing()) {
      const uint32_t in_x = stage * s.StageBytes() + turn * s.XPiecesPerTurn() * kPieceBytes,
                     in_dy = stage * s.StageBytes() + turn * s.DyPiecesPerTurn() * kPieceBytes;
      uint4 lefts[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        lefts[i] = LoadMatrices<true>(Swizzled(rows[i] + in_x, s.x.PixelBytes()));
      MultiplyLoaded<T>(sums, lefts, [&](int i) {
        return LoadMatrices<true>(Swizzled(columns[i] + in_dy, s.dy.PixelBytes()));
      });
    }
  }

  // The warps that have the first turn get the sums of all.
  __device__ __forceinline__ void Merge(const FilterSchedule& s, uint8_t* spare) {
    using Square = Pack<float, kSquareSums>;
    Square* own = reinterpret_cast<Square*>(spare) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      float* square = sums[i / kColumns] + i % kColumns * kSquareSums;
      __syncthreads();
#pragma unroll
      for (int k = 0; k < kSquareSums; ++k) own->words[k] = square[k];
      __syncthreads();
#pragma unroll 1
      for (int other = 1; first_turn == 0 && other < s.warps.Sharing(); ++other) {
        const Square others = own[other * s.warps.Count() * 32];
#pragma unroll
        for (int k = 0; k < kSquareSums; ++k) square[k] += others[k];
      }
    }
  }
};

// After a division the compiler no longer sees that these are the same in all threads, and may spill them.
__device__ inline Job InUniformRegisters(Job job) {
  job.first_in = __shfl_sync(~0u, job.first_in, 0);
  job.first_out = __shfl_sync(~0u, job.first_out, 0);
  job.group = __shfl_sync(~0u, job.group, 0);
  return job;
}

template <typename Supply, int kRows, int kColumns>
__global__ void __launch_bounds__(kGroupThreads, FilterSchedule::kBlocksPerSm)
    AmpereFilterKernel(const __grid_constant__ FilterParams p) {
  using Fetcher = TileFetcher<typename Supply::Stored>;
  __shared__ typename Supply::Stages ring;
  const FilterSchedule& s = p.schedule;
  ring.Initialise(kAddingGroups);
  Supply::Begin(s);
  __syncthreads();
  const Job job = InUniformRegisters(Job(s));
  Fetcher fetcher(s);
  auto fetch = [&] { fetcher.Next(p, job, ring.fetched, [](const Stage&) {}); };
#pragma unroll 1
  for (int i = 0; i < Fetcher::Stages(s); ++i) fetch();

  WarpSquares<typename Supply::Operand, kRows, kColumns> squares(s);
  typename Supply::Preparer preparer;
  typename Supply::Adder adder(p, job, squares.place);
  Stage fetched;
  for (int tile = blockIdx.y; tile < s.TileCount(); tile += gridDim.y, fetched.Advance(Fetcher::Stages(s))) {
    const int stage = Fetcher::kHasOwnStages ? 0 : fetched.index;
    auto await = [&] { ring.fetched[fetched.index].Wait(fetched.use); };
    if constexpr (Supply::kPrepares) {
      preparer.Prepare(p, job, CornerOf(s.tiles, tile), fetcher.Tiles(s, fetched.index), stage, await);
      __syncthreads();
    } else {
      await();
    }
    if (Fetcher::kHasOwnStages) fetch();
    adder.Before(s, AlignedSharedMemory() + stage * s.StageBytes(), stage, 0, squares.sums);
    squares.template Multiply<kIsSame<typename Supply::Stored, float>>(s, stage);
    __syncthreads();
    if (!Fetcher::kHasOwnStages) fetch();
  }
  preparer.End(p, job, AlignedSharedMemory());
  if (s.warps.Sharing() > 1) squares.Merge(s, AlignedSharedMemory());
  adder.End(p, job, squares.sums);
  if (squares.first_turn == 0) WriteSums(p, job, squares.place, squares.sums);
}

}  // namespace jcc
