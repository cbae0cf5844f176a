// Takes the scaled sums of fprop or dgrad to their true size, and works out again those that are in doubt.
//
// A faint value is off by at most 2^-25. That matters only to a pixel whose sums are all small, such as one
// that lies beside a fill value without reading it. Below its floor, such a pixel's square takes the slow
// way.
#pragma once

#include "kernels/float32/tf32.cuh"
#include "kernels/halo/slice.cuh"

namespace jcc {

// One square by the convolution's definition. A thread names two of its pixels and channels, as AddTerms
// does.
template <bool kPixelsAreRows, typename Prologue>
__device__ __forceinline__ void SquareInTf32(const PatchSchedule& s, const HaloDataArgs& args,
                                             const Image& image, const Slice& slice, const int (&pixels)[2],
                                             const int (&channels)[2], float (&sums)[kSquareSums]) {
  int written[2][3], samples[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    samples[half] = max(pixels[half], 0);
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      written[half][i] = samples[half] % s.written[i];
      samples[half] /= s.written[i];
    }
  }
#pragma unroll 1
  for (int tap = 0; tap < TapCount(s.shape.axes); ++tap) {
    int sources[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sources[half] = pixels[half] < 0 ? -1
                                       : SourceOf(s.shape.axes, s.transposed, samples[half], written[half],
                                                  tap, Prologue::kHasBorder ? s.shape.borders : nullptr);
    if (!__any_sync(~0u, max(sources[0], sources[1]) >= 0)) continue;
#pragma unroll 1
    for (int first = 0; first < s.ChannelsRead(); first += kTermsPerProduct) {
      const int term = first + threadIdx.x % 4 * kFloatsPerPiece, read = slice.first_read + term;
      FloatPiece inputs[2] = {}, weights[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (term < s.ChannelsRead() && sources[half] >= 0) {
          const int64_t offset = int64_t{sources[half]} * image.window.image_channels + read;
          inputs[half] = FloatPiece::Load(static_cast<const float*>(image.data) + offset)
                             .Map(Prologue::template Of<float, kFloatsPerPiece>(
                                 args.prologue, image.window, image.batch, samples[half], read));
        }
        if (term < s.ChannelsRead() && channels[half] < slice.count) {
          weights[half] = weights[half].Map([&](float, int k) {
            return static_cast<const float*>(
                args.kernel.data)[s.WeightAt(tap, slice.group, term + k, slice.first + channels[half])];
          });
        }
      }
      AddTerms(sums, kPixelsAreRows ? inputs : weights, kPixelsAreRows ? weights : inputs);
    }
  }
}

// `Squares` says how a thread's sums lie in kCount squares: each `Sum`, the 16 channels of a square as a
// `Block` of the slice, a `Pixel` of the batch for each line, and the `Channel` of a line or of a sum within
// the block.
template <int kWidth, typename Prologue>
class TrueSums {
 public:
  // The whole block calls it, and then waits for all its threads.
  static __device__ void Prepare(const PreparedWeights& prepared) {
    constexpr int kBlocks = kWidth / kSquareSide;
    if (threadIdx.x < kWidth)
      Kept().factors[threadIdx.x] = prepared.factors[blockIdx.y * kWidth + threadIdx.x];
    if (threadIdx.x >= kBlocks) return;
    const Floors* of_shares = prepared.floors + (blockIdx.y * kBlocks + threadIdx.x) * prepared.shares;
    Floors total{};
    for (int share = 0; share < prepared.shares; ++share) {
      total.with_faint_inputs += of_shares[share].with_faint_inputs;
      total.with_faint_weights += of_shares[share].with_faint_weights;
    }
    Kept().floors[threadIdx.x] = total;
  }

  template <typename Squares>
  static __device__ __forceinline__ void Finish(const PatchSchedule& s, const HaloDataArgs& args,
                                                const Image& image, const Slice& slice,
                                                const Scaling& scaling, const Squares& squares) {
    uint32_t doubts = InDoubt(scaling, squares);
#pragma unroll
    for (int i = 0; i < Squares::kCount * kSquareSums; ++i) {
      const int square = i / kSquareSums, channel = Squares::ChannelOfSum(i % kSquareSums);
      float& sum = squares.Sum(square, i % kSquareSums);
      sum = sum * Kept().factors[Squares::Block(square) * kSquareSide + channel] * scaling.to_true_size;
    }
    for (; doubts; doubts &= doubts - 1) {
      const int square = __ffs(doubts) - 1, first = Squares::Block(square) * kSquareSide;
      float sums[kSquareSums] = {};
      SquareInTf32<Squares::kPixelsAreRows, Prologue>(
          s, args, image, slice, {squares.Pixel(square, 0), squares.Pixel(square, 1)},
          {first + Squares::ChannelOfLine(0), first + Squares::ChannelOfLine(1)}, sums);
#pragma unroll
      for (int i = 0; i < Squares::kCount * kSquareSums; ++i) {
        float& sum = squares.Sum(i / kSquareSums, i % kSquareSums);
        sum = i / kSquareSums == square ? sums[i % kSquareSums] : sum;
      }
    }
  }

 private:
  struct OfSlice {
    alignas(16) float factors[kWidth];
    Floors floors[kWidth / kSquareSide];
  };

  static __device__ OfSlice& Kept() {
    __shared__ OfSlice kept;
    return kept;
  }

  // A bit for each square. No faint weight is zero, so only faint inputs cast doubt on a pixel of zeros.
  template <typename Squares>
  static __device__ __forceinline__ uint32_t InDoubt(const Scaling& scaling, const Squares& squares) {
    auto floor_of = [&](int square) {
      const Floors floors = Kept().floors[Squares::Block(square)];
      return floors.with_faint_weights + (scaling.has_faint ? floors.with_faint_inputs : 0);
    };
    float highest = 0;
#pragma unroll
    for (int square = 0; square < Squares::kBlocks; ++square) highest += floor_of(square);
    if (!__any_sync(~0u, highest > 0)) return 0;
    uint32_t doubts = 0;
#pragma unroll
    for (int line = 0; line < 2 * Squares::kCount; ++line) {
      const int square = line / 2, half = line % 2;
      const float floor = floor_of(square);
      auto any = [&](auto test) {
        return AnyInLine<Squares::kPixelsAreRows>(half, [&](int i) { return test(squares.Sum(square, i)); });
      };
      const bool is_large = any([&](float sum) { return !(fabsf(sum) < floor); });
      const bool is_zero = !any([](float sum) { return sum != 0; });
      doubts |= (squares.IsReal(square, half) & !is_large & (scaling.may_vanish | !is_zero)) << square;
    }
    return __reduce_or_sync(~0u, doubts);
  }
};

}  // namespace jcc
