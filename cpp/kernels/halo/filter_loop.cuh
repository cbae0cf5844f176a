// The main loop of wgrad. One warpgroup supplies tiles of x and dy. Three others keep the job's sums in
// registers through all of the block's tiles.
//
// A supply is a class whose `Run` is that warpgroup's work. The others each hold an object of it, and
// call its `Before` and `Multiplied` around each tile's products, and its `After` at the end.
#pragma once

#include "kernels/halo/channel_sums.cuh"
#include "kernels/halo/filter.cuh"
#include "kernels/halo/prologue.cuh"

namespace jcc {

constexpr int kAddingGroups = FilterSchedule::kAddingGroups;

// Fetches the block's tiles one after the other, into a ring of stages.
template <typename T>
class TileFetcher {
 public:
  __device__ TileFetcher(uint8_t* memory, int stages)
      : memory_(memory), stages_(stages), fetches_(Fetches(0)) {}

  // `await` returns once the stage that it is given is free.
  template <typename Await>
  __device__ __forceinline__ void Next(const FilterParams& p, const Job& job, Ring& ring, Await await) {
    const FilterSchedule& s = p.schedule;
    if (!fetches_ || tile_ >= s.TileCount()) return;
    const Corner tile = CornerOf(s.tiles, tile_);
    Arrival& arrival = ring.fetched[stage_.index];
    uint8_t* x = memory_ + stage_.index * s.StageBytes(sizeof(T));
    await(stage_);
    Fetch(arrival, s.x.Bytes(sizeof(T)) + s.dy.Bytes(sizeof(T)), [&] {
      CopyWindow<T>(arrival, x, XOf(p), job.XCorner(s, tile));
      CopyWindow<T>(arrival, x + s.x.Room(sizeof(T)), DyOf(p), job.DyCorner(s, tile));
    });
    tile_ += gridDim.y;
    stage_.Advance(stages_);
  }

 private:
  uint8_t* const memory_;
  const int stages_;
  const bool fetches_;
  int tile_ = blockIdx.y;
  Stage stage_;
};

// Tiles of a half type are multiplied where they arrive, after any prologue.
template <typename T, typename Prologue>
class HalfSupply {
  static_assert(sizeof(T) == kOperandBytes);

 public:
  using Operand = T;
  static constexpr bool kPrepares = Prologue::kActs;

  static __device__ void Prepare(const FilterSchedule&) { ChannelSums<T, kAddingGroups>::Prepare(); }

  static __device__ __forceinline__ void Run(const FilterParams& p, const Job& job, Ring& ring) {
    const FilterSchedule& s = p.schedule;
    uint8_t* memory = AlignedSharedMemory();
    TileFetcher<T> fetcher(memory, s.stages);
    auto fetch = [&] {
      fetcher.Next(p, job, ring, [&](const Stage& next) { ring.used[next.index].Wait(next.use - 1); });
    };
    for (int i = 1; i < s.stages; ++i) fetch();
    Stage stage;
    for (int tile = blockIdx.y; tile < s.TileCount(); tile += gridDim.y, stage.Advance(s.stages)) {
      if constexpr (Prologue::kActs) {
        Prologue::template Apply<T, 4>(p.prologue, XOf(p), job.XCorner(s, CornerOf(s.tiles, tile)),
                                       memory + stage.index * s.StageBytes(),
                                       [&] { ring.fetched[stage.index].Wait(stage.use); });
        PublishShared();
        ring.prepared[stage.index].Arrive();
      }
      fetch();
    }
    EndFetching();
  }

  __device__ HalfSupply(const FilterParams& p, const Job& job)
      : sums_dy_(p.sums_dy && job.sums_dy),
        own_dy_(p.schedule.x.Room() + job.FirstOwnPixel(p.schedule) * p.schedule.dy.PixelBytes()),
        dy_sums_(p.schedule.dy, p.schedule.TilePixels()) {}

  template <typename Sums>
  __device__ __forceinline__ void Before(const FilterSchedule&, const uint8_t* tiles, int, int group,
                                         Sums& sums) {
    Pin(sums);
    dy_sums_.Pin();
    if (sums_dy_) dy_sums_.Add(tiles + own_dy_, group);
  }

  // The tile's products are complete.
  __device__ void Multiplied() { dy_sums_.Pin(); }

  template <typename Sums>
  __device__ __forceinline__ void After(const FilterParams& p, const Job& job, Sums&) {
    if (sums_dy_) dy_sums_.Write(job.DySums(p), job.OutCount(p.schedule));
  }

 private:
  const bool sums_dy_;
  const int own_dy_;
  ChannelSums<T, kAddingGroups> dy_sums_;
};

template <typename Supply, int kColumns>
__device__ __forceinline__ void Accumulate(const FilterParams& p, const Job& job, Ring& ring, int group) {
  constexpr int kProducts = FilterSchedule::ProductsPerGroup(kColumns, kIsHopper);
  const FilterSchedule& s = p.schedule;
  const uint8_t* memory = AlignedSharedMemory();
  const int products = CeilDiv(job.across.count * s.x.channels, kProductRows);
  const int turns = CeilDiv(s.TilePixels(), kTermsPerProduct);
  const int x_advance = 2 * s.x_pitch * s.x.channels / kPieceChannels;
  const int dy_advance = kTermsPerProduct * s.dy.channels / kPieceChannels;
  const int product_advance = kProductRows / kPieceChannels * s.across.spacing;
  Supply supply(p, job);
  float sums[kProducts][kColumns / 2] = {};
  Arrival* ready = Supply::kPrepares ? ring.prepared : ring.fetched;
  Stage stage;
  for (int tile = blockIdx.y; tile < s.TileCount(); tile += gridDim.y, stage.Advance(s.stages)) {
    const uint8_t* x = memory + stage.index * s.StageBytes();
    const Operand left = Operand(s.x.PixelBytes(), s.x_pitch, s.across.spacing).In(x);
    const Operand right = Operand(s.dy.PixelBytes(), 8, s.down.spacing * s.dy.columns).In(x + s.x.Room());
    ready[stage.index].Wait(stage.use);
    supply.Before(s, x, stage.index, group, sums);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int product = i * kAddingGroups + group;
      ForEachProduct<4>(0, product < products ? turns : 0, [&](int turn) {
        MultiplyAdd<typename Supply::Operand, true, true>(
            sums[i], left.At(product * product_advance + turn * x_advance), right.At(turn * dy_advance));
      });
    }
    AwaitProducts<0>();
    supply.Multiplied();
    Pin(sums);
    ring.used[stage.index].Arrive();
  }
  supply.After(p, job, sums);
#pragma unroll
  for (int i = 0; i < kProducts; ++i) WriteProduct(p, job, i * kAddingGroups + group, sums[i]);
}

template <typename Supply, int kColumns>
__global__ void __launch_bounds__(FilterSchedule::kThreads, 1)
    HaloFilterKernel(const __grid_constant__ FilterParams p) {
  __shared__ Ring ring;
  ring.Initialise(kAddingGroups);
  Supply::Prepare(p.schedule);
  PublishShared();
  __syncthreads();
  const Job job(p.schedule);
  if (const int group = Warpgroup(); group == kAddingGroups) {
    Supply::Run(p, job, ring);
  } else {
    Accumulate<Supply, kColumns>(p, job, ring, group);
  }
}

}  // namespace jcc
