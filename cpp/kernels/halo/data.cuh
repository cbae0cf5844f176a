// fprop and dgrad of narrow layers: the walk through a schedule. A block keeps its slice of the kernel in
// shared memory. Its warpgroups work on their own patches, so that one's epilogue overlaps the others'
// products.
//
// A main loop fetches windows, applies the prologue to them and multiplies. Each kind of type has a
// data_loop.cuh.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/halo/hardware.cuh"
#include "kernels/halo/patch.cuh"

namespace jcc {

// The patches of a warpgroup.
struct PatchRange {
  int first, end, stride;

  __device__ PatchRange(const DataSchedule& s, int group, int groups) : stride(groups * gridDim.x) {
    const int count = s.shape.batch / gridDim.z * s.patches.PerSample();
    first = blockIdx.z * count + group * gridDim.x + blockIdx.x;
    end = (blockIdx.z + 1) * count;
  }
};

// A warpgroup's own ring of windows, which follows the weights in shared memory and is fetched some steps
// ahead.
template <typename T>
class OwnWindows {
 public:
  // Starts the first fetch.
  __device__ __forceinline__ OwnWindows(const DataParams& p, const Slice& slice, const PatchRange& range,
                                        int group)
      : p_(p),
        slice_(slice),
        range_(range),
        group_(group),
        room_(p.schedule.window.Room(sizeof(T))),
        fetches_(Fetches(group)),  // So each of an SM's four schedulers has one such warp.
        memory_(AlignedSharedMemory() + p.schedule.WeightBytes() + group * p.schedule.BytesPerWarpgroup()),
        index_(range.first),
        patch_(CornerOf(p.schedule.patches, index_)) {
    if (!fetches_) return;
    // A loop, since racecheck takes a predicated initialisation to have run in every thread.
#pragma unroll 1
    for (int stage = threadIdx.x % kFetchingThreads; stage < p.schedule.stages; stage += kFetchingThreads)
      Arrived(stage).Initialise(kFetchArrivals);
    PublishShared();
    SyncFetchers(group);
    FetchNext(0);
  }

  // Starts the other stages' fetches.
  __device__ __forceinline__ void Fill() {
#pragma unroll 1
    for (int stage = 1; fetches_ && stage < p_.schedule.stages; ++stage) FetchNext(stage);
  }

  __device__ Image Source() const {
    return {p_.windows, p_.args.in, p_.schedule.window, p_.indexing, p_.schedule.shape.batch};
  }

  __device__ void Await() const { Arrived(stage_.index).Wait(stage_.use); }
  __device__ uint8_t* Current() const { return memory_ + stage_.index * room_; }
  __device__ uint8_t* Converted() const { return memory_ + p_.schedule.stages * room_; }

  // All of the warpgroup must be done with the current window.
  __device__ __forceinline__ void Advance() {
    if (fetches_) FetchNext(stage_.index);
    stage_.Advance(p_.schedule.stages);
  }

 private:
  __device__ Arrival& Arrived(int stage) const {
    __shared__ Arrival arrivals[kHaloGroups][kMostStages];
    return arrivals[group_][stage];
  }

  __device__ __forceinline__ void FetchNext(int stage) {
    const DataSchedule& s = p_.schedule;
    if (index_ >= range_.end) return;
    Fetch(Arrived(stage), s.window.Bytes(sizeof(T)), [&] {
      CopyWindow<T>(Arrived(stage), memory_ + stage * room_, Source(),
                    WindowCorner(s, patch_, s.steps[step_], slice_.first_read));
    });
    if (++step_ < s.step_count) return;
    step_ = 0;
    ++patch_.plane;
    if (++plane_ < s.PlanesRead()) return;
    plane_ = 0;
    index_ += range_.stride;
    patch_ = CornerOf(s.patches, index_);
  }

  const DataParams& p_;
  const Slice& slice_;
  const PatchRange& range_;
  const int group_, room_;
  const bool fetches_;
  uint8_t* const memory_;
  Stage stage_;
  int index_, plane_ = 0, step_ = 0;  // Of the next fetch.
  Corner patch_;
};

// The schedule's products from `first` to `end`, with the weights at the start of shared memory.
template <typename T, int kSheets, int kCount>
__device__ __forceinline__ void IssueProducts(const DataParams& p, const uint8_t* window,
                                              float (&sums)[kSheets][kCount], int first, int end) {
  const Operand left = Operand(p.left).In(window), right = Operand(kColumnBytes).In(AlignedSharedMemory());
  Pin(sums);
  ForEachProduct<kIsHopper ? 4 / kSheets : 2>(first, end, [&](int i) {
    MultiplySheets<T>(sums, left, p.schedule.products[i].start, p.sheet_pieces, right,
                      i * (2 * kCount * kColumnBytes / kPieceBytes));
  });
}

// Starts a plane: the layers move up, and the last one is cleared. What the patch before left in the others
// is gone before this one writes a plane.
template <int kLayer, int kSheets, int kCount>
__device__ __forceinline__ void MoveLayersUp(float (&sums)[kSheets][kCount]) {
#pragma unroll
  for (int sheet = 0; sheet < kSheets; ++sheet) {
    // Without the addition, the compiler puts the moves between the products, which then wait for each other.
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[sheet][i] = i + kLayer < kCount ? sums[sheet][(i + kLayer) % kCount] + 0.0f : 0;
  }
}

// Starts what the epilogue will read on its way to the L2 cache.
template <typename S>
__device__ __forceinline__ void SendFor(const HaloDataArgs& args, const S& share) {
  S::ForEach([&](int span, int pixel) {
    const void* const images[] = {args.source, args.residual};
    for (const void* image : images) {
      if (image && share.Has(span, pixel))
        PrefetchToL2(static_cast<const typename S::Stored*>(image) + share.Offset(span, pixel));
    }
  });
}

template <typename Epilogue, int kStacked, template <typename, int, typename> typename Loop,
          typename Prologue>
__global__ void __launch_bounds__(32 * Epilogue::S::kWarps, 1)
    HaloDataKernel(const __grid_constant__ DataParams p) {
  using S = typename Epilogue::S;
  // Without wgmma, float32 has no registers for the epilogue's images until its sums are finished.
  constexpr bool kLoadsEarly = kIsHopper || !kConverts<typename S::Types>;
  const DataSchedule& s = p.schedule;
  const Slice slice(s);
  const int group = Warpgroup();
  const PatchRange range(s, group, S::kWarps / 4);
  Loop<S, kStacked, Prologue> loop(p, slice, range, group);
  Epilogue epilogue(p.args, slice);
  loop.Begin();

  float sums[S::kSheets][S::kWidth * kStacked / 2] = {};
  int index = range.first;
  for (; index < range.end; index += range.stride) {
    Corner patch = CornerOf(s.patches, index);
    for (int plane = 0; plane < (kStacked > 1 ? s.PlanesRead() : 1); ++plane, ++patch.plane) {
      for (int step = 0, product = 0; step < s.step_count;) {
        auto multiply_step = [&] {
          const int end = s.steps[step++].products_end;
          loop.Multiply(sums, product, end);
          product = end;
        };
        MoveLayersUp<S::kWidth / 2>(sums);
        if (plane == 0) loop.StartSums();
        while (true) {
          loop.Receive(WindowCorner(s, patch, s.steps[step], slice.first_read));
          if (s.steps[step].completes) break;
          multiply_step();
        }
        // Not sooner, or the prologue would lack registers and its fence would wait for these loads.
        const bool writes = plane >= kStacked - 1;
        S share;
        typename Epilogue::Images images;
        share.Locate(s, p.runs, slice, patch, 1 - kStacked, s.steps[step].phase);
        if (writes && kLoadsEarly) epilogue.Prefetch(share, images);
        if (writes && !kLoadsEarly && Epilogue::kLoads) SendFor(p.args, share);
        multiply_step();
        if (!writes) continue;
        loop.FinishSums(sums, share);
        if (!kLoadsEarly) epilogue.Prefetch(share, images);
        typename S::Values values;
        S::Arrange(sums, values);
        epilogue.Write(share, values, images);
      }
    }
  }
  const bool lacks_a_patch = index - group * static_cast<int>(gridDim.x) < range.end;
  loop.End(lacks_a_patch ? s.PlanesRead() * s.step_count : 0);
  epilogue.End(slice);
}

}  // namespace jcc
