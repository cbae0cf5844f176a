// Converts the float32 tiles of wgrad. No sum goes over channels, so each channel of x and of dy has a scale
// of its own. The scales shrink when a value outgrows its channel's, and the block's sums then follow.
#pragma once

#include "kernels/float32/scaling.cuh"
#include "kernels/halo/filter_supply.cuh"

namespace jcc {

constexpr int kConvertedStages = FilterSchedule::ConvertedStages(kIsHopper);

// What the supplying warpgroup shares with those that multiply, for one of the two windows.
struct ChannelTables {
  uint32_t largest[FilterSchedule::kMostChannels];  // The bits of those that the scales were chosen for.
  // For a stage whose scales are new, the powers of two that take the sums to them.
  int16_t shifts[kConvertedStages][FilterSchedule::kMostChannels];

  __device__ int Exponent(int channel) const { return ExponentFor(__uint_as_float(largest[channel])); }
};

// The channels of one window that a thread converts.
class ChannelScales {
 public:
  float scales[kFloatsPerPiece];
  Magnitudes seen[kFloatsPerPiece];

  __device__ ChannelScales() {
#pragma unroll
    for (float& scale : scales) scale = ScaleFor(0);
  }

  template <typename Batch>
  __device__ __forceinline__ void See(const Batch& batch) {
#pragma unroll
    for (int i = 0; i < Batch::kPieces / 2 * kFloatsPerPiece; ++i) {
      const int u = i / kFloatsPerPiece * 2, k = i % kFloatsPerPiece;
      Include(seen[k], batch.pieces[u][k], batch.pieces[u + 1][k]);
    }
  }

  // No scale suits an infinity.
  __device__ bool IsOutgrown() const {
    bool is_outgrown = false;
#pragma unroll
    for (int k = 0; k < kFloatsPerPiece; ++k)
      is_outgrown |=
          (Largest(seen[k]) * scales[k] > kLargestHalf) & (scales[k] > ScaleFor(Infinity<float>()));
    return is_outgrown;
  }

  // The whole warpgroup chooses its scales anew. A maximum does not depend on the order of its atomics.
  __device__ __forceinline__ void Renew(const Window& window, ChannelTables& tables, int stage) {
    const int own = threadIdx.x % FilterSchedule::kMostChannels, first = ConvertedChannel(window);
    const int former = tables.Exponent(own);
    SyncWarpgroup(kAddingGroups);
#pragma unroll
    for (int k = 0; k < kFloatsPerPiece; ++k) atomicMax(&tables.largest[first + k], seen[k].largest_bits);
    SyncWarpgroup(kAddingGroups);
#pragma unroll
    for (int k = 0; k < kFloatsPerPiece; ++k) scales[k] = PowerOfTwo(tables.Exponent(first + k));
    if (threadIdx.x % kGroupThreads == own) tables.shifts[stage][own] = tables.Exponent(own) - former;
  }
};

// Merges a value for each of a warpgroup's threads and channels. Thread i gets that of the window's channel
// i.
template <typename Value, typename Merge>
__device__ __forceinline__ Value OverPixels(const Window& window, const Value (&own)[kFloatsPerPiece],
                                            uint8_t* memory, Merge merge) {
  Value* all = reinterpret_cast<Value*>(memory);
  const int thread = threadIdx.x % kGroupThreads;
  SyncWarpgroup(kAddingGroups);
#pragma unroll
  for (int k = 0; k < kFloatsPerPiece; ++k) all[thread * kFloatsPerPiece + k] = own[k];
  SyncWarpgroup(kAddingGroups);
  Value total{};
#pragma unroll 1
  for (int i = thread; i < kGroupThreads * kFloatsPerPiece; i += window.channels) merge(total, all[i]);
  return total;
}

// The tables of both windows, and whether each stage has new scales.
enum { kOfX, kOfDy };

__device__ inline ChannelTables& Tables(int window) {
  __shared__ ChannelTables tables[2];
  return tables[window];
}

__device__ inline bool& HasNewScales(int stage) {
  __shared__ bool flags[kConvertedStages];
  return flags[stage];
}

template <typename Prologue, bool kSumsDy>
class TileConverter {
 public:
  __device__ TileConverter() {
    if constexpr (kSumsDy) DySums() = {};
  }

  template <typename Await>
  __device__ __forceinline__ void Prepare(const FilterParams& p, const Job& job, const Corner& tile,
                                          uint8_t* fetched, int stage, Await await) {
    const FilterSchedule& s = p.schedule;
    const int first_own = job.FirstOwnPixel(s);
    uint8_t* converted = AlignedSharedMemory() + stage * s.StageBytes();
    await();
    CompleteWindow<Prologue, false>(XOf(p), job.XCorner(s, tile), fetched, kAddingGroups);
    for (bool is_renewed = false;; is_renewed = true) {
      FloatPiece sums{};  // Over the tile's own pixels of dy.
      auto see_dy = [&](const auto& batch) {
        dy_.See(batch);
#pragma unroll
        for (int u = 0; u < batch.kPieces; ++u) {
          if (kSumsDy && Within(batch.Pixel(u) - first_own, s.TilePixels()))
            sums = sums.Map([&](float sum, int k) { return sum + batch.pieces[u][k]; });
        }
      };
      if (threadIdx.x % kGroupThreads == 0) HasNewScales(stage) = is_renewed;
      Convert<Prologue, false>(p.prologue, XOf(p), job.XCorner(s, tile), fetched, converted, x_.scales,
                               [&](const auto& batch) { x_.See(batch); });
      Convert<NoPrologue, false>({}, DyOf(p), {}, fetched + s.x.Room(sizeof(float)), converted + s.x.Room(),
                                 dy_.scales, see_dy);
      PublishShared();
      if (!AnyInWarpgroup(kAddingGroups, x_.IsOutgrown() | dy_.IsOutgrown())) {
        if constexpr (kSumsDy) DySums() = DySums().Map([&](float total, int k) { return total + sums[k]; });
        return;
      }
      x_.Renew(s.x, Tables(kOfX), stage);
      dy_.Renew(s.dy, Tables(kOfDy), stage);
    }
  }

  // Leaves what it has seen for the kernel that mends.
  __device__ __forceinline__ void End(const FilterParams& p, const Job& job, uint8_t* spare) {
    const FilterSchedule& s = p.schedule;
    const int thread = threadIdx.x % kGroupThreads;
    auto include = [](Magnitudes& total, const Magnitudes& one) { Include(total, one); };
    Magnitudes* seen = p.seen + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * 2 * s.kMostChannels;
    const Magnitudes of_x = OverPixels(s.x, x_.seen, spare, include),
                     of_dy = OverPixels(s.dy, dy_.seen, spare, include);
    if (thread < s.x.channels) seen[thread] = of_x;
    if (thread < s.dy.channels) seen[s.kMostChannels + thread] = of_dy;
    if constexpr (kSumsDy) {
      const float sum =
          OverPixels(s.dy, DySums().words, spare, [](float& total, float one) { total += one; });
      if (job.sums_dy && thread < job.OutCount(s)) job.DySums(p)[thread] = sum;
    }
  }

 private:
  // The thread's own. Without wgmma it also multiplies, and has no registers left for them.
  __device__ FloatPiece& DySums() {
    if constexpr (kIsHopper) {
      return dy_sums_;
    } else {
      __shared__ FloatPiece sums[kGroupThreads];
      return sums[threadIdx.x];
    }
  }

  ChannelScales x_, dy_;
  FloatPiece dy_sums_;
};

// Keeps a warp's sums at the scales of the tiles that it multiplies.
class ScaledAdder {
 public:
  __device__ ScaledAdder(const FilterParams&, const Job&, const SumsPlace& place) : place_(place) {}

  template <typename Sums>
  __device__ __forceinline__ void Before(const FilterSchedule& s, const uint8_t*, int stage, int,
                                         Sums& sums) {
    if (HasNewScales(stage)) {
      // No product is in flight, but unless told so the compiler makes each one wait for the last.
      AwaitProducts<0>();
      Pin(sums);
      Shift(s, sums, [&](int window, int channel) { return Tables(window).shifts[stage][channel]; });
    }
    Pin(sums);
  }

  __device__ void Multiplied() {}

  template <typename Sums>
  __device__ __forceinline__ void End(const FilterParams& p, const Job&, Sums& sums) {
    Shift(p.schedule, sums, [](int window, int channel) { return -Tables(window).Exponent(channel); });
  }

 private:
  // Multiplies each sum by two to the powers that `exponent` gives for its two channels.
  template <int kRows, int kCount, typename Exponent>
  __device__ __forceinline__ void Shift(const FilterSchedule& s, float (&sums)[kRows][kCount],
                                        Exponent exponent) const {
    constexpr int kMostExponent = 252;
    int of_rows[kRows][2];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i)
      of_rows[i / 2][i % 2] =
          exponent(kOfX, (place_.FirstRow(i / 2) + RowOfSum(i % 2 * 2)) & (s.x.channels - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int of_column = exponent(kOfDy, (place_.first_column + ColumnOfSum(i)) & (s.dy.channels - 1));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int both = max(-kMostExponent, min(of_rows[r][i / 2 % 2] + of_column, kMostExponent));
        // In two halves, since one power could leave float32's range where the result does not.
        sums[r][i] = sums[r][i] * PowerOfTwo(both >> 1) * PowerOfTwo(both - (both >> 1));
      }
    }
  }

  const SumsPlace place_;
};

template <typename Prologue, bool kSumsDy>
struct Float32Supply {
  using Stored = float;
  using Operand = Half;
  using Preparer = TileConverter<Prologue, kSumsDy>;
  using Adder = ScaledAdder;
  using Stages = Ring<Arriving::kThreads>;  // Each thread has its own entries of the tables.
  static constexpr bool kPrepares = true;

  static __device__ void Begin(const FilterSchedule& s) {
    for (int stage = 0; stage < kConvertedStages; ++stage) {
      uint8_t* x = AlignedSharedMemory() + stage * s.StageBytes();
      ClearZeros(s.x, x);
      ClearZeros(s.dy, x + s.x.Room());
    }
    if (threadIdx.x < s.kMostChannels)
      Tables(kOfX).largest[threadIdx.x] = Tables(kOfDy).largest[threadIdx.x] = 0;
  }
};

}  // namespace jcc
