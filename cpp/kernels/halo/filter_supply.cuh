// How the tiles of wgrad get to the tensor cores. hopper/ and ampere/ each have a main loop that uses these.
//
// A supply has two classes. The warpgroup that fetches calls its `Preparer` for each tile and at the end.
// Those that multiply call their `Adder` around each tile's products, and at the end.
#pragma once

#include "kernels/halo/channel_sums.cuh"
#include "kernels/halo/filter.cuh"
#include "kernels/halo/prologue.cuh"

namespace jcc {

constexpr int kAddingGroups = FilterSchedule::AddingGroups(kIsHopper);

// Fetches the block's tiles one after the other, into a ring of stages.
template <typename T>
class TileFetcher {
 public:
  static constexpr bool kHasOwnStages = sizeof(T) != kOperandBytes;

  __device__ explicit TileFetcher(const FilterSchedule& s)
      : memory_(AlignedSharedMemory() + (kHasOwnStages ? SwizzledRoom(s.OperandBytes()) : 0)),
        fetches_(Fetches(0)) {}

  static __device__ int Stages(const FilterSchedule& s) {
    return kHasOwnStages ? s.float32_stages : s.stages;
  }

  __device__ uint8_t* Tiles(const FilterSchedule& s, int stage) const {
    return memory_ + stage * s.StageBytes(sizeof(T));
  }

  // `await` returns once the stage that it is given is free.
  template <typename Await>
  __device__ __forceinline__ void Next(const FilterParams& p, const Job& job, Arrival* fetched, Await await) {
    const FilterSchedule& s = p.schedule;
    if (!fetches_ || tile_ >= s.TileCount()) return;
    const Corner tile = CornerOf(s.tiles, tile_);
    Arrival& arrival = fetched[stage_.index];
    uint8_t* x = Tiles(s, stage_.index);
    await(stage_);
    Fetch(arrival, s.x.Bytes(sizeof(T)) + s.dy.Bytes(sizeof(T)), [&] {
      CopyWindow<T>(arrival, x, XOf(p), job.XCorner(s, tile));
      CopyWindow<T>(arrival, x + s.x.Room(sizeof(T)), DyOf(p), job.DyCorner(s, tile));
    });
    tile_ += gridDim.y;
    stage_.Advance(Stages(s));
  }

 private:
  uint8_t* const memory_;
  const bool fetches_;
  int tile_ = blockIdx.y;
  Stage stage_;
};

// Tiles of a half type are multiplied where they arrive, after any prologue.
template <typename T, typename Prologue>
struct HalfSupply {
  static_assert(sizeof(T) == kOperandBytes);
  using Stored = T;
  using Operand = T;
  using Stages = Ring<Arriving::kWarpsOnHopper>;
  static constexpr bool kPrepares = Prologue::kActs;

  // The whole block calls it, and then publishes shared memory.
  static __device__ void Begin(const FilterSchedule&) { ChannelSums<T, kAddingGroups>::Prepare(); }

  struct Preparer {
    // Once `await` has returned, the tiles are at `fetched`, and the stage is free.
    template <typename Await>
    __device__ __forceinline__ void Prepare(const FilterParams& p, const Job& job, const Corner& tile,
                                            uint8_t* fetched, int /*stage*/, Await await) {
      Prologue::template Apply<T, 4>(p.prologue, XOf(p), job.XCorner(p.schedule, tile), fetched, await);
      PublishShared();
    }

    __device__ void End(const FilterParams&, const Job&, uint8_t* /*spare*/) {}
  };

  class Adder {
   public:
    __device__ Adder(const FilterParams& p, const Job& job, const SumsPlace&)
        : sums_dy_(p.sums_dy && job.sums_dy),
          own_dy_(p.schedule.x.Room() + job.FirstOwnPixel(p.schedule) * p.schedule.dy.PixelBytes()),
          dy_sums_(p.schedule.dy, p.schedule.TilePixels()) {}

    template <typename Sums>
    __device__ __forceinline__ void Before(const FilterSchedule&, const uint8_t* tiles, int /*stage*/,
                                           int group, Sums& sums) {
      Pin(sums);
      dy_sums_.Pin();
      if (sums_dy_) dy_sums_.Add(tiles + own_dy_, group);
    }

    // The tile's products are complete.
    __device__ void Multiplied() { dy_sums_.Pin(); }

    template <typename Sums>
    __device__ __forceinline__ void End(const FilterParams& p, const Job& job, Sums&) {
      if (sums_dy_) dy_sums_.Write(job.DySums(p), job.OutCount(p.schedule));
    }

   private:
    const bool sums_dy_;
    const int own_dy_;
    ChannelSums<T, kAddingGroups> dy_sums_;
  };
};

}  // namespace jcc
