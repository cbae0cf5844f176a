// The kernel of wide layers, and the work of its two multiplying warpgroups.
#pragma once

#include "kernels/float32/true_sums.cuh"
#include "kernels/wide/supply.cuh"
#include "kernels/wide/weights.cuh"

namespace jcc {

// Notes the pixel of each of a warpgroup's columns, and sends for what the epilogue will read there.
template <typename S, int kPixels>
__device__ __forceinline__ void LocatePixels(const WideParams& p, const Slice& slice, const Corner& patch,
                                             const uint8_t (&phase)[3], int group, int* pixels) {
  using T = typename S::Stored;
  constexpr int kLineChannels = 128 / sizeof(T);
  const int first_column = group % S::kPixelShares * kPixels,
            first_channel = group * kProductRows % S::kWidth;
  SyncWarpgroup(group);
#pragma unroll 1
  for (int column = threadIdx.x % kGroupThreads; column < kPixels; column += kGroupThreads) {
    const int pixel = pixels[column] = PixelOfColumn(p, patch, phase, first_column + column);
#pragma unroll
    for (int line = 0; line < kProductRows / kLineChannels; ++line) {
      const int channel = first_channel + line * kLineChannels;
      if (pixel < 0 || channel >= slice.count) continue;
      const int64_t offset = int64_t{pixel} * slice.image_channels + slice.in_image + channel;
      if (p.args.source) PrefetchToL2(static_cast<const T*>(p.args.source) + offset);
      if (p.args.residual) PrefetchToL2(static_cast<const T*>(p.args.residual) + offset);
    }
  }
  SyncWarpgroup(group);
}

// What later pixels read is on its way meanwhile, and more of it as the sums leave their registers.
template <typename S, typename Epilogue, int kCount>
__device__ __forceinline__ void WriteSums(Epilogue& epilogue, const Slice& slice, const int* pixels,
                                          int group, const float (&sums)[kCount]) {
  constexpr int kAtOnce = WideSchedule::kPixelsAtOnce, kTurns = 2 * kCount / kAtOnce;
  constexpr int kLoadedRegisters = Epilogue::kLoads * sizeof(typename S::Loaded) / sizeof(float);
  constexpr int kSpareRegisters = 144 - kCount;
  // Beside the moments of float32, further loads would be spilled, and that waits for them.
  constexpr int kMostAhead = kIsHopper && !(Epilogue::kMeasures && kConverts<typename S::Types>) ? 3 : 1;
  // The turns whose loads have started, once a turn's sums have left their registers.
  auto started = [](int turn) {
    const int loads = kLoadedRegisters ? (kSpareRegisters + turn * kAtOnce / 2) / kLoadedRegisters : 0;
    return turn < 0 ? 0 : turn + Min(kMostAhead, loads > 1 ? loads : 1);
  };
  S shares[kTurns];
  typename Epilogue::Images images[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn > 0) SyncWarpgroup(group);
    S::Deposit(sums + turn * kAtOnce / 2);
#pragma unroll
    for (int next = 0; next < kTurns; ++next) {
      if (next < started(turn - 1) || next >= started(turn)) continue;
      shares[next].Locate(slice, pixels + next * kAtOnce);
      epilogue.Prefetch(shares[next], images[next]);
    }
    SyncWarpgroup(group);
    typename S::Values values;
    S::Collect(values);
    epilogue.Write(shares[turn], values, images[turn]);
  }
}

template <typename T, int kBatch, int kCount>
__device__ __forceinline__ void MultiplyWindow(const WideSchedule& s, const Operand& window, int first,
                                               int end, WeightStream<kBatch>& weights,
                                               float (&sums)[kCount]) {
#pragma unroll 1
  for (int product = first; product < end; product += kBatch) {
    uint4 batch[kBatch];
    weights.Read(batch);
    Pin(sums);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) MultiplyAdd<T>(sums, batch[i], window.At(s.products[product + i].start));
    EndProducts();
    weights.Refill();
    AwaitProducts<0>();
    Pin(sums);
  }
}

template <typename S, int kPixels, int kBatch, typename Prologue, typename Epilogue>
__device__ __forceinline__ void MakePatches(const WideParams& p, const Slice& slice, WideRing& ring,
                                            Epilogue& epilogue, int group) {
  using Types = typename S::Types;
  alignas(8) __shared__ int pixels_of_groups[kMultiplyingGroups][kPixels];
  const WideSchedule& s = p.schedule;
  int* pixels = pixels_of_groups[group];
  const int first_pixel = group % S::kPixelShares * kPixels / 8 * s.run_pitch;
  Arrival* ready = kConverts<Types> || Prologue::kActs ? ring.prepared : ring.fetched;
  WeightStream<kBatch> weights(p, (blockIdx.y * S::kWidth + SummedChannel<S::kWidth>()) / kSquareSide);
  // The second warpgroup starts some windows late, so that each one's epilogue overlaps the other's products.
  const int lead = Min(Min(s.stages - 2, 2), s.step_count * s.chunks);
  if (group == 1) AwaitSignal(0);
  Stage stage;
  for (int index = blockIdx.x; index < s.patch_count; index += gridDim.x) {
    for (int step = 0, first = 0; step < s.step_count;) {
      LocatePixels<S, kPixels>(p, slice, PatchCorner(s, index), s.steps[step].phase, group, pixels);
      float sums[kPixels / 2] = {};
      Scaling scaling;
      do {
        const int end = s.steps[step].products_end;
        for (int chunk = 0; chunk < s.chunks; ++chunk, stage.Advance(s.stages)) {
          ready[stage.index].Wait(stage.use);
          if constexpr (kConverts<Types>) {
            scaling = ReadByFirstLane(ring.scalings[stage.index]);
            if (scaling.of_earlier_sums != 1) Rescale(sums, scaling);
          }
          const Operand window =
              Operand(p.columns).In(ring.Window(p, stage.index) + first_pixel * s.window.PixelBytes());
          MultiplyWindow<typename Types::Operand>(s, window, first, end, weights, sums);
          ring.MarkUsed(stage.index);
          if (group == 0 && stage.use == 0 && stage.index + 1 == lead) Signal(0);
        }
        first = end;
      } while (!s.steps[step++].completes);
      if constexpr (kConverts<Types>) {
        TrueSums<S::kWidth, Prologue>::Finish(s, p.args, SourceOf(p), slice, scaling,
                                              WideSquares<S, kPixels>{sums, pixels});
      }
      WriteSums<S>(epilogue, slice, pixels, group, sums);
    }
  }
  weights.End();
  epilogue.End(slice);
}

template <typename Epilogue, int kPixels, int kBatch, typename Prologue>
__global__ void __launch_bounds__(kWideThreads, 1) WideKernel(const __grid_constant__ WideParams p) {
  using S = typename Epilogue::S;
  constexpr int kSupplyRegisters = Prologue::kActs ? 88 : 72,
                kMultiplyingRegisters = 252 - kSupplyRegisters / 2;
  __shared__ WideRing ring;
  const WideSchedule& s = p.schedule;
  const Slice slice(s);
  ring.Initialise(kMultiplyingGroups);
  for (int stage = 0; stage < s.stages; ++stage) ClearZeros(s.window, ring.Window(p, stage));
  Epilogue epilogue(p.args, slice);
  AwaitEarlierKernel();
  if constexpr (kConverts<typename S::Types>) TrueSums<S::kWidth, Prologue>::Prepare(p.args.prepared);
  PublishShared();
  __syncthreads();
  if (const int group = Warpgroup(); group == kMultiplyingGroups) {
    ShrinkRegistersTo<kSupplyRegisters>();
    Supply<typename S::Types, Prologue>(p, slice, ring);
  } else {
    GrowRegistersTo<kMultiplyingRegisters>();
    MakePatches<S, kPixels, kBatch, Prologue>(p, slice, ring, epilogue, group);
  }
}

}  // namespace jcc
