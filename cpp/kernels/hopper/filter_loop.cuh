// The main loop of wgrad on sm90. One warpgroup supplies tiles of x and dy. Three others keep the job's sums
// in registers through all of the block's tiles.
#pragma once

#include "kernels/halo/filter_supply.cuh"

namespace jcc {

template <typename Supply>
__device__ __forceinline__ void SupplyTiles(const FilterParams& p, const Job& job,
                                            typename Supply::Stages& ring) {
  using Fetcher = TileFetcher<typename Supply::Stored>;
  const FilterSchedule& s = p.schedule;
  Fetcher fetcher(s);
  auto await_products = [&](const Stage& stage) { ring.used[stage.index].Wait(stage.use - 1); };
  auto fetch = [&] {
    fetcher.Next(p, job, ring.fetched, [&](const Stage& next) {
      if (!Fetcher::kHasOwnStages) await_products(next);
    });
  };
  // Where tiles are multiplied as they arrive, one stage is in use.
#pragma unroll 1
  for (int i = !Fetcher::kHasOwnStages; i < Fetcher::Stages(s); ++i) fetch();

  typename Supply::Preparer preparer;
  Stage stage, fetched;
  for (int tile = blockIdx.y; tile < s.TileCount(); tile += gridDim.y) {
    if constexpr (Supply::kPrepares) {
      preparer.Prepare(p, job, CornerOf(s.tiles, tile), fetcher.Tiles(s, fetched.index), stage.index, [&] {
        ring.fetched[fetched.index].Wait(fetched.use);
        if (Fetcher::kHasOwnStages) await_products(stage);
      });
      ring.MarkPrepared(stage.index);
    }
    fetch();
    stage.Advance(s.stages);
    fetched.Advance(Fetcher::Stages(s));
  }
  preparer.End(p, job, fetcher.Tiles(s, 0));
}

template <typename Supply, int kColumns>
__device__ __forceinline__ void Accumulate(const FilterParams& p, const Job& job,
                                           typename Supply::Stages& ring, int group) {
  constexpr int kProducts = FilterSchedule::ProductsPerGroup(kColumns);
  const FilterSchedule& s = p.schedule;
  const uint8_t* memory = AlignedSharedMemory();
  const int products = CeilDiv(job.across.count * s.x.channels, kProductRows);
  const int product_advance = kProductRows / kPieceChannels * s.across.spacing;
  const SumsPlace place{static_cast<int>(threadIdx.x / 32 * kSquareSide), kAddingGroups * kProductRows, 0};
  typename Supply::Adder adder(p, job, place);
  float sums[kProducts][kColumns / 2] = {};
  Arrival* ready = Supply::kPrepares ? ring.prepared : ring.fetched;
  Stage stage;
  for (int tile = blockIdx.y; tile < s.TileCount(); tile += gridDim.y, stage.Advance(s.stages)) {
    const uint8_t* x = memory + stage.index * s.StageBytes();
    const Operand left = Operand(s.XLayout()).In(x), right = Operand(s.DyLayout()).In(x + s.x.Room());
    ready[stage.index].Wait(stage.use);
    adder.Before(s, x, stage.index, group, sums);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int product = i * kAddingGroups + group;
      ForEachProduct<4>(0, product < products ? s.Turns() : 0, [&](int turn) {
        MultiplyAdd<typename Supply::Operand, true, true>(
            sums[i], left.At(product * product_advance + turn * s.XPiecesPerTurn()),
            right.At(turn * s.DyPiecesPerTurn()));
      });
    }
    AwaitProducts<0>();
    adder.Multiplied();
    Pin(sums);
    ring.MarkUsed(stage.index);
  }
  adder.End(p, job, sums);
  WriteSums(p, job, place, sums);
}

template <typename Supply, int kColumns>
__global__ void __launch_bounds__((kAddingGroups + 1) * kGroupThreads, 1)
    HopperFilterKernel(const __grid_constant__ FilterParams p) {
  __shared__ typename Supply::Stages ring;
  ring.Initialise(kAddingGroups);
  Supply::Begin(p.schedule);
  PublishShared();
  __syncthreads();
  const Job job(p.schedule);
  if (const int group = Warpgroup(); group == kAddingGroups) {
    SupplyTiles<Supply>(p, job, ring);
  } else {
    Accumulate<Supply, kColumns>(p, job, ring, group);
  }
}

}  // namespace jcc
