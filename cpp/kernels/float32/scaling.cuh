// float32 is multiplied as float16, which has TF32's ten bits of mantissa and twice its rate. Powers of two
// make up for its narrow range. A value that is still too small for all its digits is called faint.
#pragma once

#include "kernels/halo/hardware.cuh"
#include "kernels/halo/prologue.cuh"

namespace jcc {

constexpr float kLargestHalf = 65504, kLeastNormalHalf = 0x1p-14f, kLeastHalf = 0x1p-24f;
constexpr int kFloatsPerPiece = kPieceBytes / sizeof(float);
using FloatPiece = Pack<float, kFloatsPerPiece>;

// Takes `largest` to between 2^12 and 2^13 as far as float32 allows, so later values have room to be larger.
__device__ inline int ExponentFor(float largest) {
  return 139 - max(13, static_cast<int>(__float_as_uint(largest) >> 23));
}
__device__ inline float PowerOfTwo(int exponent) { return __uint_as_float((127 + exponent) << 23); }
__device__ inline float ScaleFor(float largest) { return PowerOfTwo(ExponentFor(largest)); }
__device__ inline float Reciprocal(float power) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power));
}

// Two at once, since sm90 then needs fewer instructions.
__device__ inline void Include(Magnitudes& seen, float first, float second) {
  const uint32_t a = __float_as_uint(fabsf(first)), b = __float_as_uint(fabsf(second));
  seen.largest_bits = __vimax3_u32(seen.largest_bits, a, b);
  seen.below_smallest = __viaddmin_u32(b, ~0u, __viaddmin_u32(a, ~0u, seen.below_smallest));
}

__device__ inline void Include(Magnitudes& seen, const Magnitudes& others) {
  seen.largest_bits = max(seen.largest_bits, others.largest_bits);
  seen.below_smallest = min(seen.below_smallest, others.below_smallest);
}

// A NaN counts as an infinity.
__device__ inline float Largest(const Magnitudes& seen) {
  return fminf(__uint_as_float(seen.largest_bits), Infinity<float>());
}

// With nothing but zeros, `below_smallest` stands for a NaN.
__device__ inline bool HasFaint(const Magnitudes& seen, float scale) {
  return __uint_as_float(seen.below_smallest) * scale < kLeastNormalHalf;
}

// The first of the channels that a thread converts, in every pixel that it meets.
__device__ inline int ConvertedChannel(const Window& window) {
  return threadIdx.x * kFloatsPerPiece & (window.channels - 1);
}

// A bit for each of a thread's pieces of a window, which is set unless it is padding. The threads that have
// the same pixels share the work.
template <bool kHasSamples>
__device__ __forceinline__ uint32_t PiecesInImage(const Image& image, const Corner& corner, int shift) {
  const int lane = threadIdx.x % 32,
            first = (threadIdx.x % kGroupThreads - lane + lane * kGroupThreads) >> shift;
  uint32_t own = 0;
#pragma unroll 2
  for (int i = 0; i < 32 >> shift; ++i) {
    const uint32_t bits = __ballot_sync(
        ~0u, (first + i < image.indexing.pixels) & IsInImage<kHasSamples>(image, corner, first + i));
    own = i == lane >> shift ? bits : own;
  }
  return own;
}

constexpr int kPiecesAtOnce = 4;

// A thread's next pieces of a window, which are `stride` pixels apart.
template <int kPieceCount>
struct FloatBatch {
  static constexpr int kPieces = kPieceCount;
  FloatPiece pieces[kPieces];
  int first_pixel, stride;

  __device__ int Pixel(int u) const { return first_pixel + u * stride; }
};

// Fills in any border. Beyond a window's end Convert loads the last piece again, which is another thread's.
template <typename Prologue, bool kHasSamples>
__device__ __forceinline__ void CompleteWindow(const Image& image, const Corner& corner, uint8_t* fetched,
                                               int group) {
  if constexpr (Prologue::kHasBorder) {
    Prologue::template FillBorder<float, kHasSamples>(image, corner, fetched);
    SyncWarpgroup(group);
  }
}

// One warpgroup takes a fetched window through the prologue, scales it and writes it for the tensor cores.
// `see` gets each batch before it is scaled, with zeros beyond the window's end.
template <typename Prologue, bool kHasSamples, int kPieces = kPiecesAtOnce, typename See>
__device__ __forceinline__ void Convert(const PrologueArgs& args, const Image& image, const Corner& corner,
                                        const uint8_t* fetched, uint8_t* converted,
                                        const float (&scales)[kFloatsPerPiece], See see) {
  using Halves = Pack<Half, kFloatsPerPiece>;
  using Batch = FloatBatch<kPieces>;
  const Window& window = image.window;
  const int thread = threadIdx.x % kGroupThreads, shift = __ffs(window.channels) - __ffs(kFloatsPerPiece);
  const int channel = corner.channel + ConvertedChannel(window), pixels = image.indexing.pixels;
  const uint32_t last_piece = ((pixels << shift) - 1) * kPieceBytes;
  uint32_t source = thread * kPieceBytes;
  auto* target =
      reinterpret_cast<Halves*>(converted + Swizzled(thread * sizeof(Halves), window.PixelBytes()));
  Batch next{{}, thread >> shift, kGroupThreads >> shift};
  auto load_next = [&] {
#pragma unroll
    for (int u = 0; u < kPieces; ++u, source += kGroupThreads * kPieceBytes)
      next.pieces[u] = *reinterpret_cast<const FloatPiece*>(fetched + min(source, last_piece));
  };
  load_next();
  const bool is_real = channel < window.image_channels && Within(corner.plane, window.image[0]);
  const auto prologue = Prologue::template Of<float, kFloatsPerPiece>(args, window, image.batch,
                                                                      corner.sample, is_real ? channel : 0);
  uint32_t in_image = 0;
  if constexpr (Prologue::kSparesPadding)
    in_image = PiecesInImage<kHasSamples>(image, corner, shift) & -is_real;

  auto convert = [&](Batch batch, bool is_whole) {
    auto exists = [&](int u) { return is_whole || batch.Pixel(u) < pixels; };
#pragma unroll
    for (int u = 0; u < kPieces; ++u) {
      const bool is_taken = Prologue::kSparesPadding ? in_image >> u & 1 : exists(u);
      batch.pieces[u] = batch.pieces[u].Map([&](float x, int k) {
        const float value = prologue(x, k);
        return is_taken ? value : 0;
      });
    }
    see(batch);
#pragma unroll
    for (int u = 0; u < kPieces; ++u, target += kGroupThreads) {
      const Halves halves =
          Halves::Round(batch.pieces[u].Map([&](float x, int k) { return x * scales[k]; }).words);
      StoreSharedIf(exists(u), target, halves.words);
    }
    in_image >>= kPieces;
  };
  // The products keep shared memory busy, so the loads start a whole batch early.
  const int whole_batches = (static_cast<uint32_t>(pixels) << shift) / (kPieces * kGroupThreads);
#pragma unroll 2
  for (int i = 0; i < whole_batches; ++i) {
    const Batch batch = next;
    next.first_pixel = next.Pixel(kPieces);
    load_next();
    __syncwarp();
    convert(batch, true);
  }
  if (next.first_pixel < pixels) convert(next, false);
}

// Counts those of a converted window, at least up to two. Each warp gives the `below_smallest` of its own
// part, so only a window whose faint values are all one warp's has to be read. A whole warp calls it.
__device__ __forceinline__ int CountFaint(const Image& image, const uint8_t* converted, const uint4& of_warps,
                                          float scale) {
  auto has_faint = [&](uint32_t below_smallest) { return HasFaint({0, below_smallest}, scale); };
  const uint32_t warps = has_faint(of_warps.x) | has_faint(of_warps.y) << 1 | has_faint(of_warps.z) << 2 |
                         has_faint(of_warps.w) << 3;
  if (__popc(warps) != 1) return __popc(warps);
  const int pixel_bytes = image.window.PixelBytes(), bytes = image.indexing.pixels * pixel_bytes;
  auto is_faint = [](uint32_t half) { return (half & 0x7fff) - 1 < 0x3ff; };
  uint32_t count = 0;
#pragma unroll 1
  for (int offset = ((__ffs(warps) - 1) * 32 + threadIdx.x % 32) * sizeof(uint2); offset < bytes;
       offset += kGroupThreads * sizeof(uint2)) {
    const uint2 bits = *reinterpret_cast<const uint2*>(converted + Swizzled(offset, pixel_bytes));
    count += is_faint(bits.x) + is_faint(bits.x >> 16) + is_faint(bits.y) + is_faint(bits.y >> 16);
  }
  return __reduce_add_sync(~0u, count);
}

// What the sums of a patch must know of a window.
struct Scaling {
  float of_earlier_sums;  // Takes them to this window's scale.
  float to_true_size;
  bool has_faint;   // In any of the patch's windows so far.
  bool may_vanish;  // Whether they may have become zeros, or equals that cancel.
};

// In fprop and dgrad all of a patch's windows have one scale, which shrinks if one of them needs that. Each
// window is first converted with the scale of the one before, since its largest value is not known until
// then.
class PatchScale {
 public:
  __device__ void StartPatch() {
    seen_ = {};
    faint_count_ = 0;
  }

  // Converts a window, which the whole warpgroup may then multiply.
  template <typename Prologue, bool kHasSamples, int kPieces = kPiecesAtOnce>
  __device__ __forceinline__ Scaling Convert(const PrologueArgs& args, const Image& image,
                                             const Corner& corner, uint8_t* fetched, uint8_t* converted,
                                             int group) {
    constexpr float kLeastLargest = 0x1p10f;
    CompleteWindow<Prologue, kHasSamples>(image, corner, fetched, group);
    const float former = scale_;
    const bool is_first = Largest(seen_) == 0;
    uint4 of_warps;
    while (true) {
      Magnitudes own[2];  // Two chains of comparisons overlap.
      auto see = [&](const auto& batch) {
#pragma unroll
        for (const FloatPiece& piece : batch.pieces) {
          Include(own[0], piece[0], piece[1]);
          Include(own[1], piece[2], piece[3]);
        }
      };
      jcc::Convert<Prologue, kHasSamples, kPieces>(args, image, corner, fetched, converted,
                                                   {scale_, scale_, scale_, scale_}, see);
      PublishShared();
      Include(own[0], own[1]);
      of_warps = IncludeWarpgroup(own[0], group);
      const float largest = Largest(seen_) * scale_;
      const bool suits = Largest(seen_) == 0 || (largest <= kLargestHalf && largest >= kLeastLargest);
      if (suits || scale_ == ScaleFor(Largest(seen_))) break;
      scale_ = ScaleFor(Largest(seen_));
    }
    // Ordinary data has a lone faint value now and then, which must not send all its zeros the slow way.
    const bool has_faint = HasFaint(seen_, scale_);
    if (has_faint && faint_count_ < 2) {
      const bool is_lost = __uint_as_float(seen_.below_smallest) * scale_ < kLeastHalf;
      faint_count_ += is_lost ? 2 : CountFaint(image, converted, of_warps, scale_);
    }
    return {is_first ? 1 : scale_ * Reciprocal(former), Reciprocal(scale_), has_faint, faint_count_ > 1};
  }

 private:
  // Returns each warp's `below_smallest`.
  __device__ __forceinline__ uint4 IncludeWarpgroup(const Magnitudes& own, int group) {
    __shared__ uint4 of_warps[2][kHaloGroups][2];  // Two sets, so that one barrier does for each turn.
    uint4(&set)[2] = of_warps[turn_ ^= 1][group];
    const uint32_t largest = __reduce_max_sync(~0u, own.largest_bits);
    const uint32_t smallest = __reduce_min_sync(~0u, own.below_smallest);
    if (threadIdx.x % 32 == 0) {
      (&set[0].x)[threadIdx.x / 32 % 4] = largest;
      (&set[1].x)[threadIdx.x / 32 % 4] = smallest;
    }
    SyncWarpgroup(group);
    const uint4 most = set[0], least = set[1];
    Include(seen_, {max(max(most.x, most.y), max(most.z, most.w)),
                    min(min(least.x, least.y), min(least.z, least.w))});
    return least;
  }

  float scale_ = 1;
  Magnitudes seen_;
  int turn_ = 0, faint_count_ = 0;
};

template <int kCount>
__device__ __forceinline__ void Rescale(float (&sums)[kCount], const Scaling& scaling) {
#pragma unroll
  for (float& sum : sums) sum *= scaling.of_earlier_sums;
}

}  // namespace jcc
