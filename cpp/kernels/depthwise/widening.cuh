// A 1x1 layer and the sliding window after it. The wide image between them exists only in registers.
//
// A product's rows and columns may stand for any channels and pixels. They are chosen so that each thread
// gets what the window needs: its own pair of channels, along the rows of its own band. A block's warps have
// different channels of the same four bands, and share x through shared memory.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/common/pairs.cuh"
#include "kernels/depthwise/sliding_data.cuh"

namespace jcc {

// The compiler cannot see through this, so it keeps the value and does not work it out again for each row.
__device__ inline uint32_t Kept(uint32_t value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// As a selection, the compiler would take three instructions for each bit of a mask.
__device__ inline void ClearUnless(uint32_t condition, uint32_t& word) {
  asm("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mov.b32 %0, 0; }" : "+r"(word) : "r"(condition));
}

__device__ inline void ClearUnless(uint32_t condition, float& value) {
  uint32_t word = __float_as_uint(value);
  ClearUnless(condition, word);
  value = __uint_as_float(word);
}

__device__ inline float Tf32(float x) { return __uint_as_float(RoundedToTf32(x)); }

// The rows of x in flight. A tile is a product's 8 columns: two adjacent pixels of each band.
template <typename T, typename W, int kProducts, int kThreads>
class NarrowRows {
 public:
  static constexpr int kTiles = (W::kInputs + 1) / 2, kPixels = kTiles * 8;
  static constexpr int kPixelBytes = WideningPixelBytes(kProducts), kRowBytes = kPixels * kPixelBytes;

  // Each thread copies a share of one pixel in every row.
  template <typename BandOf>
  __device__ NarrowRows(const WideningParams& p, BandOf band_of, int first_row) : p_(p), row_(first_row) {
    const Slide& slide = p.slide;
    const int pixel = threadIdx.x / kCopiers, first = threadIdx.x % kCopiers * kPiece;
    const Band band = band_of(pixel % 8 / 2);
    const int column = slide.width.first_input + band.left * W::kIn + pixel / 8 * 2 + pixel % 2;
    const bool copies =
        pixel < kPixels && band.sample < slide.args.batch && Within(column, slide.width.inputs);
    const int end = slide.height.first_input + (band.bottom + W::kReach - 1) * W::kIn;
    end_ = Kept(copies ? max(0, min(end, slide.height.inputs)) : 0);
    const int64_t rows_above = int64_t{band.sample} * slide.height.inputs + row_;
    source_ = static_cast<const T*>(p.x) + (rows_above * slide.width.inputs + column) * p.channels_in + first;
    target_ = Kept(pixel * kPixelBytes + first * sizeof(T));
  }

  // Pixels that do not exist are left as they are, since a column of a product affects no other.
  __device__ __forceinline__ void FetchNext(int stage) {
    const int first = threadIdx.x % kCopiers * kPiece;
#pragma unroll
    for (int i = 0; i < W::kIn; ++i, ++row_, source_ += p_.slide.width.inputs * p_.channels_in) {
      if (!Within(row_, end_)) continue;
#pragma unroll
      for (int term = 0; term < kTerms; term += kCopiers * kPiece) {
        // Only the last piece may lie beyond the channels.
        const bool is_last = term + kCopiers * kPiece >= kTerms;
        if (is_last && first + term >= kTerms) break;
        const bool exists = !is_last || first + term < p_.channels_in;
        CopyPiece(Row(stage, i) + target_ + term * sizeof(T), exists ? source_ + term : p_.x, exists);
      }
    }
    EndCopies();
  }

  // Rounds this thread's pieces of float32 once they have arrived, so that not every warp has to.
  __device__ __forceinline__ void RoundToOperands(int stage) const {
    if (!kIsSame<T, float> || !end_) return;
#pragma unroll
    for (int i = 0; i < W::kIn; ++i) {
#pragma unroll
      for (int term = 0; term < kTerms; term += kCopiers * kPiece) {
        if (threadIdx.x % kCopiers * kPiece + term >= kTerms) break;
        uint8_t* place = Row(stage, i) + target_ + term * sizeof(T);
        const float4 x = *reinterpret_cast<const float4*>(place);
        *reinterpret_cast<float4*>(place) = {Tf32(x.x), Tf32(x.y), Tf32(x.z), Tf32(x.w)};
      }
    }
  }

  static __device__ uint8_t* Row(int stage, int row) {
    extern __shared__ __align__(16) uint8_t stages[];
    return stages + (stage * W::kIn + row) * kRowBytes;
  }

 private:
  static constexpr int kPiece = kPieceBytes / sizeof(T), kTerms = kProducts * kProductBytes / sizeof(T);
  static constexpr int kCopiers = kProducts > 1 && kThreads >= 4 * kPixels ? 4
                                  : kThreads >= 2 * kPixels                ? 2
                                                                           : 1;
  static_assert(kThreads >= kPixels);

  const WideningParams& p_;
  const T* source_;
  int row_, target_;
  int end_;  // Of the rows that this thread copies.
};

// A thread's share of the 1x1 layer. Rows i and i + 8 of a product are the channels 2 * i and 2 * i + 1.
template <typename T, int kProducts, typename F>
class Widener {
 public:
  __device__ __forceinline__ Widener(const WideningParams& p, int channel) : alpha_(p.alpha) {
    place_ = Kept(threadIdx.x % 8 * kPixelBytes + threadIdx.x % 32 / 8 * kPieceBytes);
    auto pair_of = [&](int term) {
      const T* source = static_cast<const T*>(p.w) + int64_t{term} * p.slide.args.channels + channel;
      return Pack<T, kPair>::LoadOrZero(term < p.channels_in, source);
    };
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      if constexpr (kIsSame<T, float>) {
        const int term = i * 8 + threadIdx.x % 4;
        const auto early = pair_of(term), late = pair_of(term + 4);
        weights_[i] = {RoundedToTf32(early[0]), RoundedToTf32(early[1]), RoundedToTf32(late[0]),
                       RoundedToTf32(late[1])};
      } else {
        const int term = i * 16 + threadIdx.x % 4 * 2;
        const uint2 early = Transposed(pair_of(term).words[0], pair_of(term + 1).words[0]);
        const uint2 late = Transposed(pair_of(term + 8).words[0], pair_of(term + 9).words[0]);
        weights_[i] = {early.x, early.y, late.x, late.y};
      }
    }
#pragma unroll
    for (int v = 0; v < kPair; ++v) {
      scale_[v] = p.scale ? p.scale[channel + v] : 1;
      bias_[v] = p.bias ? p.bias[channel + v] : 0;
    }
  }

  // One row of the thread's band, rounded as if it were stored. `present` has a bit for each pixel.
  template <int kColumns>
  __device__ __forceinline__ void Widen(const uint8_t* row, uint32_t present,
                                        Pack<T, kPair> (&wide)[kColumns]) const {
    constexpr int kTiles = (kColumns + 1) / 2;
    const uint32_t first = SharedAddress(row) + place_;
    float sums[kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kProducts; i += 2) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint32_t place = first + tile * 8 * kPixelBytes + i * kProductBytes;
        const uint4 x = i + 1 < kProducts ? LoadMatrices<false>(place) : LoadTwoMatrices(place);
        MultiplyAddInWarp<T>(sums[tile], weights_[i], x.x, x.y);
        if (i + 1 < kProducts) MultiplyAddInWarp<T>(sums[tile], weights_[i + 1], x.z, x.w);
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float* of_pixel = &sums[i / 2][i % 2];
      const float before[kPair] = {fma(of_pixel[0], scale_[0], bias_[0]),
                                   fma(of_pixel[2], scale_[1], bias_[1])};
      wide[i] = Activated<T>(MakeActivation<F>(alpha_), before);
#pragma unroll
      for (auto& word : wide[i].words) ClearUnless(present & 1 << i, word);
    }
  }

 private:
  static constexpr int kPixelBytes = WideningPixelBytes(kProducts);

  uint32_t place_;  // In a tile, of what this thread names for a load of matrices.
  uint4 weights_[kProducts];
  float scale_[kPair], bias_[kPair];
  const float& alpha_;
};

// `Before` is the 1x1 layer's activation, and F the window's.
template <typename T, typename W, int kProducts, int kWarps, int kResident, typename Before, typename F,
          Measure kMeasure>
__global__ void __launch_bounds__(kWarps * 32, kResident)
    WideningKernel(const __grid_constant__ WideningParams p) {
  const Slide& slide = p.slide;
  const DepthwiseArgs& args = slide.args;
  // Blocks that share their bands run together, so the L2 cache serves all but the first.
  uint32_t down = blockIdx.x;
  const int own_channel = p.blocks_of_channels.Take(down) * kWarps * kWarpChannels + threadIdx.x / 4 * kPair;
  const int first_band = p.blocks_of_bands.Take(down) * kWarpBands;
  const int top = down * slide.band_rows, bottom = min(top + slide.band_rows, slide.height.units);
  auto band_of = [&](int index) {
    uint32_t sample = first_band + index;
    const int left = slide.across.Take(sample) * W::kUnits;
    return Band{static_cast<int>(sample), left, top, bottom};
  };

  // The step that finishes a unit takes the last rows of its window. Those above the image add nothing.
  auto row_of = [&](int unit) { return slide.height.first_input + (unit + W::kReach - 1) * W::kIn; };
  int unit = top - (W::kReach - 1);
  while (row_of(unit) + W::kIn <= 0) ++unit;
  NarrowRows<T, W, kProducts, kWarps * 32> narrow(p, band_of, row_of(unit));
#pragma unroll
  for (int stage = 0; stage < kWideningStages - 1; ++stage) narrow.FetchNext(stage);

  // A thread beyond the channels or the batch still copies and multiplies, but it stores nothing.
  const Band band = band_of(threadIdx.x % kWarpBands);
  const bool stores = own_channel < args.channels && band.sample < args.batch;
  const int channel = min(own_channel, args.channels - kPair);
  const Widener<T, kProducts, Before> widener(p, channel);
  OpenRows<T, W> open(slide, channel);
  open.Begin();
  const uint32_t columns = Kept(InputsOf<W>(slide, static_cast<const T*>(p.x), band, 0).columns);
  auto out = OutputsOf<W>(slide, static_cast<T*>(args.out), band, channel);
  out.columns = Kept(stores ? out.columns : 0);
  Finisher<T, kMeasure> finisher;

#pragma unroll 1
  for (int stage = 0; unit < bottom && row_of(unit) < slide.height.inputs; ++unit) {
    AwaitCopies<kWideningStages - 2>();
    narrow.RoundToOperands(stage);
    __syncthreads();  // This step's rows have arrived, and the last one's stage is free.
    narrow.FetchNext(stage ? stage - 1 : kWideningStages - 1);
    Pack<T, kPair> wide[W::kIn][W::kInputs];
#pragma unroll
    for (int i = 0; i < W::kIn; ++i) {
      widener.Widen(narrow.Row(stage, i), Within(row_of(unit) + i, slide.height.inputs) ? columns : 0,
                    wide[i]);
    }
    open.MoveUpAndAdd(wide);
    if (unit >= top) finisher.Row(MakeActivation<F>(args.alpha), open.sums[0], out);
    if (++stage == kWideningStages) stage = 0;
  }
#pragma unroll 1
  for (; unit < bottom; ++unit) {  // Below the image.
    open.MoveUp();
    if (unit >= top) finisher.Row(MakeActivation<F>(args.alpha), open.sums[0], out);
  }
  if (stores) finisher.template EndBand<W>(slide, band, channel);
}

}  // namespace jcc
