// The warpgroup that fetches a wide layer's windows, applies the prologue, and converts float32.
#pragma once

#include "kernels/float32/scaling.cuh"
#include "kernels/wide/share.cuh"

namespace jcc {

// What the warpgroups share. The windows follow the weights in dynamic shared memory.
struct WideRing : Ring<Arriving::kWarpsOnHopper> {
  Scaling scalings[kMostStages];

  static __device__ uint8_t* Window(const WideParams& p, int stage) {
    return AlignedSharedMemory() + p.first_window + stage * p.room;
  }

  static __device__ uint8_t* Float32Window(const WideParams& p, int stage) {
    return AlignedSharedMemory() + p.first_float32_window + stage * p.float32_room;
  }
};

// Goes through a block's windows in the order in which they are multiplied.
class WindowCursor {
 public:
  __device__ explicit WindowCursor(const WideSchedule& s)
      : index_(blockIdx.x), patch_(PatchCorner(s, index_)) {}

  __device__ bool IsDone(const WideSchedule& s) const { return index_ >= s.patch_count; }

  __device__ bool StartsSums(const WideSchedule& s) const {
    return chunk_ == 0 && (step_ == 0 || s.steps[step_ - 1].completes);
  }

  __device__ Corner Where(const WideSchedule& s, const Slice& slice) const {
    return WindowCorner(s, patch_, s.steps[step_], slice.first_read + chunk_ * s.window.channels);
  }

  __device__ __forceinline__ void Advance(const WideSchedule& s) {
    if (++chunk_ < s.chunks) return;
    chunk_ = 0;
    if (++step_ < s.step_count) return;
    step_ = 0;
    index_ += gridDim.x;
    patch_ = PatchCorner(s, index_);
  }

 private:
  int index_, step_ = 0, chunk_ = 0;
  Corner patch_;
};

__device__ inline Image SourceOf(const WideParams& p) {
  return {p.windows, p.args.in, p.schedule.window, p.indexing, p.schedule.shape.batch};
}

template <typename Types, typename Prologue>
__device__ __forceinline__ void Supply(const WideParams& p, const Slice& slice, WideRing& ring) {
  using T = typename Types::Stored;
  const WideSchedule& s = p.schedule;
  const int fetched_stages = kConverts<Types> ? s.float32_stages : s.stages;
  auto fetched_window = [&](int stage) {
    return kConverts<Types> ? ring.Float32Window(p, stage) : ring.Window(p, stage);
  };
  const bool fetches = Fetches(0);
  WindowCursor ahead(s);
  Stage next;
  auto fetch = [&] {
    if (!fetches || ahead.IsDone(s)) return;
    if (!kConverts<Types>) ring.used[next.index].Wait(next.use - 1);
    Arrival& arrival = ring.fetched[next.index];
    Fetch(arrival, s.window.Bytes(sizeof(T)), [&] {
      CopyWindow<T, true>(arrival, fetched_window(next.index), SourceOf(p), ahead.Where(s, slice));
    });
    ahead.Advance(s);
    next.Advance(fetched_stages);
  };
  // A window of a half type is multiplied where it arrives, so one stage is in use.
#pragma unroll 1
  for (int i = !kConverts<Types>; i < fetched_stages; ++i) fetch();

  PatchScale scale;
  Stage stage, fetched;
  for (WindowCursor cursor(s); !cursor.IsDone(s); cursor.Advance(s)) {
    auto await = [&] { ring.fetched[fetched.index].Wait(fetched.use); };
    if constexpr (kConverts<Types>) {
      if (cursor.StartsSums(s)) scale.StartPatch();
      await();
      ring.used[stage.index].Wait(stage.use - 1);
      const Scaling scaling = scale.Convert<Prologue, true>(
          p.args.prologue, SourceOf(p), cursor.Where(s, slice), fetched_window(fetched.index),
          ring.Window(p, stage.index), kMultiplyingGroups);
      if (threadIdx.x % kGroupThreads == 0) ring.scalings[stage.index] = scaling;
      ring.MarkPrepared(stage.index);
    } else if constexpr (Prologue::kActs) {
      Prologue::template Apply<T, 4, true>(p.args.prologue, SourceOf(p), cursor.Where(s, slice),
                                           ring.Window(p, stage.index), await);
      PublishShared();
      ring.MarkPrepared(stage.index);
    }
    fetch();
    stage.Advance(s.stages);
    fetched.Advance(fetched_stages);
  }
  EndFetching();
}

}  // namespace jcc
