// The main loop of a narrow layer's fprop and dgrad in a half type.
#pragma once

#include "kernels/halo/data.cuh"
#include "kernels/halo/prologue.cuh"
#include "kernels/halo/weights.cuh"

namespace jcc {

template <typename S, int kStacked, typename Prologue>
class HalfDataLoop {
  using T = typename S::Types::Operand;
  static_assert(!kConverts<typename S::Types>, "A window is multiplied as it is stored.");

 public:
  // Starts the first fetch, and loads the kernel.
  __device__ __forceinline__ HalfDataLoop(const DataParams& p, const Slice& slice, const PatchRange& range,
                                          int group)
      : p_(p), group_(group), windows_(p, slice, range, group) {
    p.args.kernel.Visit<T>([&](const auto* kernel) {
      LoadWeights<S, kStacked>(p.schedule, slice, kernel, AlignedSharedMemory());
    });
  }

  // Also waits for whatever the epilogue has put into shared memory.
  __device__ __forceinline__ void Begin() {
    PublishShared();
    __syncthreads();
    windows_.Fill();
    if (kTakesTurns && Partner() < group_) Signal(Partner());
  }

  __device__ void StartSums() {}

  // Waits for the next window, which starts at this corner, and applies the prologue.
  __device__ __forceinline__ void Receive(const Corner& corner) {
    if constexpr (Prologue::kActs) {
      Prologue::template Apply<T, 2>(p_.args.prologue, windows_.Source(), corner, windows_.Current(),
                                     [&] { windows_.Await(); });
      PublishShared();
      SyncWarpgroup(group_);
    } else {
      windows_.Await();
    }
  }

  // Adds the schedule's products from `first` to `end`, and is then done with the window.
  template <typename Sums>
  __device__ __forceinline__ void Multiply(Sums& sums, int first, int end) {
    if (kTakesTurns) AwaitSignal(group_);
    IssueProducts<T>(p_, windows_.Current(), sums, first, end);
    if (kTakesTurns) Signal(Partner());
    AwaitProducts<0>();
    Pin(sums);
    SyncWarpgroup(group_);
    windows_.Advance();
  }

  template <typename Sums>
  __device__ void FinishSums(Sums&, const S&) {}

  // A warpgroup that has had fewer steps than the first one passes those turns.
  __device__ __forceinline__ void End(int missed_steps) {
    if (!kTakesTurns) return;
    for (int turn = 0; turn < missed_steps; ++turn) {
      AwaitSignal(group_);
      Signal(Partner());
    }
    if (group_ < Partner()) AwaitSignal(group_);
  }

 private:
  // Left alone, the warpgroups would share the tensor cores and then all leave them idle. So they pair up,
  // and take turns with their partner. Without wgmma, it takes all of them to keep the tensor cores busy.
  static constexpr bool kTakesTurns = kIsHopper;
  __device__ int Partner() const { return group_ ^ 2; }

  const DataParams& p_;
  const int group_;
  OwnWindows<T> windows_;
};

}  // namespace jcc
