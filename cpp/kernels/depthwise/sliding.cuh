// Depthwise convolution with a small square kernel, as a window that slides down the image.
//
// A thread owns two channels, a few columns and a band of rows. The whole kernel and the rows in progress
// stay in its registers, so it loads and converts each input once. It moves in units: one row or column of
// y, and so `stride` of x.
#pragma once

#include "kernels/depthwise/strips.cuh"

namespace jcc {

// `kUp` is for a dgrad, whose outputs are the finer grid. A thread has kAcross units of each row.
template <int K, int S, bool kUp, int kAcross>
struct Window {
  static constexpr int kTaps = K, kReach = (K + S - 1) / S;
  static constexpr int kUnits = kAcross, kResidentBlocks = ResidentWindows(K);
  static constexpr int kIn = kUp ? 1 : S, kOut = kUp ? S : 1;  // Per unit.
  static constexpr int kInputs = (kUnits + kReach - 1) * kIn, kOutputs = kUnits * kOut;
  static constexpr int kOpenRows = kReach * kOut;

  // The tap that joins an input and an output, if it is from 0 to K - 1.
  static constexpr int Tap(int input, int output) {
    return kUp ? output - (input - (kReach - 1)) * S : input - output * S;
  }

  // Calls visit(open row, output, tap, channel, value) for each product of the newest rows of inputs.
  template <typename Pair, typename Visit>
  static __device__ __forceinline__ void ForEachProduct(const Pair (&rows)[kIn][kInputs], Visit visit) {
#pragma unroll
    for (int open = 0; open < kOpenRows; ++open) {
#pragma unroll
      for (int i = 0; i < kIn * kInputs; ++i) {
#pragma unroll
        for (int output = 0; output < kOutputs; ++output) {
          const int down = Tap((kReach - 1) * kIn + i / kInputs, open), across = Tap(i % kInputs, output);
          if (down < 0 || down >= K || across < 0 || across >= K) continue;
#pragma unroll
          for (int v = 0; v < kPair; ++v)
            visit(open, output, down * K + across, v, rows[i / kInputs][i % kInputs][v]);
        }
      }
    }
  }
};

// One thread's share, in units.
struct Band {
  int sample, left, top, bottom;
};

template <typename W>
__device__ Band BandAt(const Slide& p, uint32_t index) {
  const int left = p.across.Take(index) * W::kUnits, top = p.down.Take(index) * p.band_rows;
  return {static_cast<int>(index), left, top, min(top + p.band_rows, p.height.units)};
}

// From sm100 on, constants need registers too. A cursor then adds its channel last, so that the sum with each
// image's address is not kept.
constexpr bool kIsShortOfRegisters = __CUDA_ARCH__ >= 1000;

// Goes down some columns of an image, and knows which of its pixels exist.
template <typename T, int kColumns>
struct Cursor {
  T* first;
  int row, end, pixel_bytes, width;
  uint32_t columns = 0;

  __device__ Cursor(const Image<T>& image, int sample, int top, int bottom, int left, int channel)
      : first(kIsShortOfRegisters ? Step(image.At(sample, 0, top, left, 0), channel, sizeof(T))
                                  : image.At(sample, 0, top, left, channel)),
        row(top),
        end(max(0, min(bottom, image.height))),
        pixel_bytes(image.pixel_bytes),
        width(image.width) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) columns |= Within(left + i, width) << i;
  }

  __device__ bool InImage() const { return Within(row, end); }
  __device__ uint32_t Present() const { return InImage() ? columns : 0; }

  // Calls visit(column, address, whether that pixel exists) along the current row.
  template <typename Visit>
  __device__ __forceinline__ void ForEachPixel(Visit visit) const {
    uint32_t present = Present();
    asm("" : "+r"(present));  // Or the compiler keeps the comparisons instead.
    T* address = first;
#pragma unroll
    for (int i = 0; i < kColumns; ++i, address = Step(address, 1, pixel_bytes))
      visit(i, address, present >> i & 1);
  }

  __device__ void Descend() {
    first = Advance(first, int64_t{width} * pixel_bytes);
    ++row;
  }
};

// The next rows of a cursor, with zeros outside the image. They load while the rows before are used.
template <typename T, int kRows, int kColumns>
struct LoadedRows {
  Pack<T, kPair> values[kRows][kColumns];
  uint32_t present[kRows];  // A bit for each pixel that exists.
  bool any = false;

  __device__ __forceinline__ explicit LoadedRows(Cursor<const T, kColumns>& cursor) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      any |= cursor.InImage();
      present[row] = cursor.Present();
      cursor.ForEachPixel([&](int i, const T* address, bool exists) {
        values[row][i] = Pack<T, kPair>::LoadOrZero(exists, address);
      });
      cursor.Descend();
    }
  }
};

// A norm's vectors for one thread's channels. Without any, it changes nothing.
struct PairNorm {
  float center[kPair] = {}, gain[kPair] = {1, 1}, shift[kPair] = {};

  __device__ PairNorm(const float* vectors, int channels, int channel) {
    if (!vectors) return;
#pragma unroll
    for (int v = 0; v < kPair; ++v) {
      auto row = [&](int index) { return vectors[int64_t{index} * channels + channel + v]; };
      center[v] = row(kCenter);
      gain[v] = row(kGain);
      shift[v] = row(kShift);
    }
  }

  __device__ float operator()(float x, int v) const { return fma(x - center[v], gain[v], shift[v]); }
};

template <typename W, typename T>
__device__ Cursor<const T, W::kInputs> InputsOf(const Slide& p, const T* data, const Band& band,
                                                int channel) {
  const Image<const T> image{data, 1, p.height.inputs, p.width.inputs,
                             p.args.channels * static_cast<int>(sizeof(T))};
  const int first = p.height.first_input;
  return {image,
          band.sample,
          first + band.top * W::kIn,
          first + (band.bottom + W::kReach - 1) * W::kIn,
          p.width.first_input + band.left * W::kIn,
          channel};
}

template <typename W, typename T>
__device__ Cursor<T, W::kOutputs> OutputsOf(const Slide& p, T* data, const Band& band, int channel) {
  const Image<T> image{data, 1, p.height.outputs, p.width.outputs,
                       p.args.channels * static_cast<int>(sizeof(T))};
  const int first = p.height.first_output;
  return {image,
          band.sample,
          first + band.top * W::kOut,
          first + band.bottom * W::kOut,
          p.width.first_output + band.left * W::kOut,
          channel};
}

template <typename T, int kWeights>
__device__ __forceinline__ void LoadWeights(const DepthwiseArgs& args, int channel, bool flipped,
                                            float (&weights)[kWeights][kPair]) {
  Pack<T, kPair> pairs[kWeights];
  args.kernel.Visit<T>([&](const auto* kernel) {
#pragma unroll
    for (int tap = 0; tap < kWeights; ++tap) {
      const int index = (flipped ? kWeights - 1 - tap : tap) * args.channels + channel;
      pairs[tap] = Pack<T, kPair>::LoadRounded(kernel + index);
    }
  });
#pragma unroll
  for (int tap = 0; tap < kWeights; ++tap) {
    weights[tap][0] = pairs[tap][0], weights[tap][1] = pairs[tap][1];
    // Or the compiler converts them anew for each row.
    asm("" : "+f"(weights[tap][0]), "+f"(weights[tap][1]));
  }
}

// Writes this block's sums as its part of (parts, K, K, channels). Every thread must call it.
template <int K>
__device__ __forceinline__ void WriteTaps(const DepthwiseArgs& args, const float (&sums)[K * K][kPair]) {
  const uint2 thread = ThreadAfresh();
  const int channel = FirstColumn<kPair>(thread);
#pragma unroll
  for (int row = 0; row < K; ++row) {
    Sums<float, K> taps[kPair];
#pragma unroll
    for (int i = 0; i < K * kPair; ++i)
      taps[i % kPair].fields[i / kPair] = sums[row * K + i / kPair][i % kPair];
    MergeRows<kBlockThreads>(taps);
    if (thread.y == 0 && channel < args.channels) {
      float* target = args.workspace + (int64_t{blockIdx.y} * K + row) * K * args.channels + channel;
#pragma unroll
      for (int i = 0; i < K; ++i) {
        Pack<float, kPair>{taps[0].fields[i], taps[1].fields[i]}.Store(target + i * args.channels);
      }
    }
    __syncthreads();
  }
}

}  // namespace jcc
