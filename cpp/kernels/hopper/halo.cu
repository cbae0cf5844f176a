// A 3x3 or 3x3x3 convolution that fetches its input once for all taps. cuDNN fetches it for each tap, so
// with few channels it waits for the L2 cache.
//
// A warpgroup makes a patch of 8x8 pixels from a window of 10x10. Each tap is a product whose left side
// starts at that tap's pixel of the window. In 3D the warpgroup goes down through the planes, and the three
// taps in depth are more columns of the product, so one plane feeds three planes of results.
#include "kernels/common/pack.cuh"
#include "kernels/hopper/hopper.h"
#include "kernels/hopper/wgmma.cuh"

namespace jcc {
namespace {

using T = __nv_bfloat16;
constexpr int kGroups = 4, kPatch = 8, kWindow = kPatch + 2, kPlaneTaps = 9, kPiece = 8;

template <int kRead, int kDepthTaps>
struct Sizes {
  static constexpr int kChannelsRead = kRead, kTaps = kDepthTaps;
  static constexpr int kWritten = HaloChannelsPerBlock(kDepthTaps), kColumns = kWritten * kDepthTaps;
  static constexpr int kRowBytes = kRead * sizeof(T), kWeightBytes = kPlaneTaps * kColumns * kRowBytes;
  static constexpr int kWindowBytes = kWindow * kWindow * kRowBytes, kStages = kRead == 32 ? 4 : 2;
  static constexpr int kStageBytes = CeilDiv(kWindowBytes, kSwizzlePeriod) * kSwizzlePeriod;
  static constexpr int kSharedBytes = kWeightBytes + kGroups * kStages * kStageBytes;
};

struct Params {
  CUtensorMap windows;
  HaloArgs args;
  int patches_across, patches_down;
};

struct Patch {
  int sample, top, left;

  __device__ Patch(const Params& p, uint32_t index)
      : sample(index / p.patches_across / p.patches_down),
        top(index / p.patches_across % p.patches_down * kPatch),
        left(index % p.patches_across * kPatch) {}
};

// Writes this block's weights as (tap in the plane, column, channel read). The columns are shuffled so that a
// thread's sums are adjacent channels, which it can store in one piece.
template <typename S>
__device__ void LoadWeights(const HaloArgs& args, uint8_t* weights) {
  constexpr int kPieces = S::kChannelsRead / kPiece;
  const int read_step = args.transposed ? 1 : args.channels_written;
  const int written_step = args.transposed ? S::kChannelsRead : 1;
#pragma unroll 3
  for (int i = threadIdx.x; i < kPlaneTaps * kPieces * S::kColumns; i += kGroups * kGroupThreads) {
    const int column = i % S::kColumns, piece = i / S::kColumns % kPieces, tap = i / S::kColumns / kPieces;
    const int channel = blockIdx.y * S::kWritten + column % S::kWritten / 32 * 32 + column % 8 / 2 * 8 +
                        column % 32 / 8 * 2 + column % 2;
    const int forwards = (S::kTaps - 1 - column / S::kWritten) * kPlaneTaps + tap;
    const int stored = args.transposed ? S::kTaps * kPlaneTaps - 1 - forwards : forwards;
    const T* source = static_cast<const T*>(args.kernel) + stored * S::kChannelsRead * args.channels_written +
                      channel * written_step + piece * kPiece * read_step;
    Pack<T, kPiece> values;
    if (args.transposed) {
      values = Pack<T, kPiece>::Load(source);
    } else {
      float gathered[kPiece];
#pragma unroll
      for (int k = 0; k < kPiece; ++k) gathered[k] = source[k * read_step];
      values = Pack<T, kPiece>::Round(gathered);
    }
    const int offset = (tap * S::kColumns + column) * S::kRowBytes + piece * sizeof(values);
    values.Store(reinterpret_cast<T*>(weights + Swizzled<S::kRowBytes>(offset)));
  }
}

// Stores the first kWritten columns of the sums. A thread has two pixels, one above the other.
template <typename S>
__device__ __forceinline__ void StorePlane(const HaloArgs& args, const Patch& patch, int plane,
                                           const float (&sums)[S::kColumns / 2]) {
  const int thread = threadIdx.x % kGroupThreads, height = args.axes[1].output, width = args.axes[2].output;
  const int row = patch.top + thread / 32 * 2, column = patch.left + thread % 32 / 4;
  const int64_t pixel =
      ((int64_t{patch.sample} * args.axes[0].output + plane) * height + row) * width + column;
  T* out = static_cast<T*>(args.out) + blockIdx.y * S::kWritten + thread % 4 * kPiece;
#pragma unroll
  for (int part = 0; part < S::kWritten / 16; ++part) {
    const int below = part % 2, half = part / 2;
    float values[kPiece];
#pragma unroll
    for (int k = 0; k < kPiece; ++k) values[k] = sums[half * 16 + below * 2 + k / 2 * 4 + k % 2];
    if (row + below < height && column < width) {
      Pack<T, kPiece>::Round(values).Store(out + (pixel + below * width) * args.channels_written + half * 32);
    }
  }
}

template <typename S>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1) HaloKernel(const __grid_constant__ Params p) {
  __shared__ Arrival all_arrivals[kGroups][S::kStages];
  const HaloArgs& args = p.args;
  const int group = Warpgroup(), thread = threadIdx.x % kGroupThreads;
  uint8_t* weights = AlignedSharedMemory();
  uint8_t* windows = weights + S::kWeightBytes + group * S::kStages * S::kStageBytes;
  Arrival* arrivals = all_arrivals[group];

  const int patches = args.batch * p.patches_down * p.patches_across;
  const int first = group * gridDim.x + blockIdx.x, workers = kGroups * gridDim.x;
  const int depth = S::kTaps == 1 ? 1 : args.axes[0].input;
  auto fetch = [&](int step) {
    const int index = first + step / depth * workers, stage = step % S::kStages;
    if (index >= patches) return;
    const Patch patch(p, index);
    arrivals[stage].Expect(S::kWindowBytes);
    arrivals[stage].Fetch(windows + stage * S::kStageBytes, p.windows, patch.left - args.axes[2].before,
                          patch.top - args.axes[1].before, patch.sample * depth + step % depth);
  };
  if (thread == 0) {
    for (int stage = 0; stage < S::kStages; ++stage) arrivals[stage].Initialise();
    PublishShared();
    for (int step = 0; step < S::kStages; ++step) fetch(step);
  }
  LoadWeights<S>(args, weights);
  PublishShared();
  __syncthreads();

  for (int index = first, step = 0; index < patches; index += workers) {
    const Patch patch(p, index);
    float sums[S::kColumns / 2] = {};
    for (int plane = 0; plane < depth; ++plane, ++step) {
      const int stage = step % S::kStages;
      arrivals[stage].Wait(step / S::kStages);
      const Operand<S::kRowBytes> window(windows + stage * S::kStageBytes, kWindow), taps(weights);
      Pin(sums);
      BeginProducts();
#pragma unroll
      for (int tap = 0; tap < kPlaneTaps; ++tap) {
#pragma unroll
        for (int term = 0; term < S::kChannelsRead; term += kTermsPerProduct) {
          MultiplyAdd(sums, window.At(tap / 3 * kWindow + tap % 3, term), taps.At(tap * S::kColumns, term));
        }
      }
      EndProducts();
      AwaitProducts<0>();
      Pin(sums);
      SyncWarpgroup(group);
      if (thread == 0) fetch(step + S::kStages);

      // The plane above is now complete, and the sums of the others move up.
      if (plane >= S::kTaps / 2) StorePlane<S>(args, patch, plane - S::kTaps / 2, sums);
      constexpr int kShift = S::kWritten / 2, kKept = S::kColumns / 2 - kShift;
#pragma unroll
      for (int i = 0; i < S::kColumns / 2; ++i)
        sums[i] = i < kKept ? sums[(i + kShift) % (kKept + kShift)] : 0;
    }
    if (S::kTaps > 1) StorePlane<S>(args, patch, depth - 1, sums);
  }
}

template <typename S>
cudaError_t Launch(cudaStream_t stream, const HaloArgs& args) {
  const auto& [depth, height, width] = args.axes;
  Params p{{},
           args,
           static_cast<int>(CeilDiv(width.output, kPatch)),
           static_cast<int>(CeilDiv(height.output, kPatch))};
  if (const cudaError_t error = MapTiles(
          p.windows, args.in, {S::kChannelsRead, width.input, height.input, args.batch * depth.input},
          {S::kChannelsRead, kWindow, kWindow, 1})) {
    return error;
  }
  const int slices = args.channels_written / S::kWritten;
  const int blocks = std::clamp(args.cores / slices, 1, args.batch * p.patches_down * p.patches_across);
  return LaunchWithShared(HaloKernel<S>, dim3(blocks, slices), kGroups * kGroupThreads, S::kSharedBytes,
                          S::kSharedBytes, stream, p);
}

}  // namespace

cudaError_t HaloConvolve(cudaStream_t stream, const HaloArgs& args) {
  if (args.axes[0].kernel == 3) {
    return args.channels_read == 32 ? Launch<Sizes<32, 3>>(stream, args) : Launch<Sizes<64, 3>>(stream, args);
  }
  return args.channels_read == 32 ? Launch<Sizes<32, 1>>(stream, args) : Launch<Sizes<64, 1>>(stream, args);
}

}  // namespace jcc
