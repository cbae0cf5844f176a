// The last pass of batch norm and both gradients of the depthwise convolution before it, in one kernel.
//
// The gradient between the two layers exists only in registers, so four tensors move instead of seven. A
// thread owns pixels of x, and holds the rows of that gradient which reach them.
#pragma once

#include "kernels/depthwise/rows_of_x.cuh"

namespace jcc {

// The norm's last pass, for one thread's channels.
struct NormGradient : PairNorm {
  float offset[kPair], slope[kPair];
  float factor[kPair] = {1, 1}, addend[kPair] = {};

  __device__ NormGradient(const NormBehind& norm, int channels, int channel)
      : PairNorm(norm.vectors, channels, channel) {
#pragma unroll
    for (int v = 0; v < kPair; ++v) {
      offset[v] = norm.correction[int64_t{kOffset} * channels + channel + v];
      slope[v] = norm.correction[int64_t{kSlope} * channels + channel + v];
    }
  }

  __device__ void LoadGate(const float* gate, const DepthwiseArgs& args, int sample, int channel) {
#pragma unroll
    for (int v = 0; v < kPair; ++v) {
      auto row = [&](int index) {
        return gate[(int64_t{index} * args.batch + sample) * args.channels + channel + v];
      };
      factor[v] = row(kFactor);
      addend[v] = row(kAddend);
    }
  }

  template <typename F>
  __device__ float operator()(const F& activation, float dy, float y, int v) const {
    const float deviation = y - center[v];
    const float g = activation.Gradient(fma(deviation, gain[v], shift[v]), fma(dy, factor[v], addend[v]));
    return fma(g, gain[v], fma(deviation, slope[v], offset[v]));
  }
};

// Stores one of a unit's rows of dx, and adds its share to the kernel's gradient.
template <typename W, typename T, typename Row>
__device__ __forceinline__ void BothGradients(const float (&window)[W::kReach][W::kInputs][kPair], int row,
                                              const Row& x,
                                              const float (&weights)[W::kTaps * W::kTaps][kPair],
                                              float (&dw)[W::kTaps * W::kTaps][kPair],
                                              Cursor<T, W::kOutputs>& out, PairSums& sums) {
  out.ForEachPixel([&](int column, T* address, bool present) {
    float dx[kPair] = {};
#pragma unroll
    for (int i = 0; i < W::kReach * W::kInputs; ++i) {
      const int down = W::Tap(i / W::kInputs, row), across = W::Tap(i % W::kInputs, column);
      if (down < 0 || down >= W::kTaps || across < 0 || across >= W::kTaps) continue;
#pragma unroll
      for (int v = 0; v < kPair; ++v) {
        const float gradient = window[i / W::kInputs][i % W::kInputs][v];
        dx[v] += gradient * weights[down * W::kTaps + across][v];
        dw[down * W::kTaps + across][v] += gradient * x.values[column][v];
      }
    }
    const auto rounded = x.Gradient(column, dx, sums);
    if (present) rounded.Store(address);
  });
  out.Descend();
}

// F is the activation after the norm, and `Before` that of the prologue.
template <typename T, typename W, typename F, template <typename, int, typename> typename RowOf,
          typename Before>
__global__ void __launch_bounds__(kBlockThreads, 1)
    SlidingBackwardKernel(const __grid_constant__ SlidingBackwardParams params) {
  using Row = RowOf<T, W::kOutputs, Before>;
  const Slide& p = params.slide;
  const NormBehind& norm = params.norm;
  const DepthwiseArgs& args = p.args;
  const int channel = FirstColumn<kPair>();
  float dw[W::kTaps * W::kTaps][kPair] = {};
  PairSums sums = {};
  if (channel < args.channels) {
    float weights[W::kTaps * W::kTaps][kPair];
    LoadWeights<T>(args, channel, false, weights);
    NormGradient through_norm(norm, args.channels, channel);
    const PairNorm norm_before(args.prologue.vectors, args.channels, channel);
#pragma unroll 1
    for (uint32_t index = blockIdx.y * blockDim.y + threadIdx.y; index < p.bands;
         index += gridDim.y * blockDim.y) {
      const Band band = BandAt<W>(p, index);
      if (norm.gate) through_norm.LoadGate(norm.gate, args, band.sample, channel);
      auto dy = InputsOf<W>(p, static_cast<const T*>(args.a), band, channel);
      auto y = InputsOf<W>(p, static_cast<const T*>(norm.y), band, channel);
      auto x = OutputsOf<W>(p, static_cast<const T*>(norm.x), band, channel);
      auto dx = OutputsOf<W>(p, static_cast<T*>(args.out), band, channel);
      LoadedRows<T, 1, W::kInputs> next_dy(dy), next_y(y);
      LoadedRows<T, W::kOut, W::kOutputs> next_x(x);
      float window[W::kReach][W::kInputs][kPair] = {};
#pragma unroll 1
      for (int unit = band.top - (W::kReach - 1); unit < band.bottom; ++unit) {
#pragma unroll
        for (int i = 0; i < (W::kReach - 1) * W::kInputs * kPair; ++i) {
          const int row = i / kPair / W::kInputs, column = i / kPair % W::kInputs;
          window[row][column][i % kPair] = window[row + 1][column][i % kPair];
        }
        const uint32_t present = next_dy.any ? dy.columns : 0;
        const F activation = MakeActivation<F>(args.alpha);
#pragma unroll
        for (int i = 0; i < W::kInputs * kPair; ++i) {
          const int column = i / kPair, v = i % kPair;
          const float value =
              through_norm(activation, next_dy.values[0][column][v], next_y.values[0][column][v], v);
          window[W::kReach - 1][column][v] = present >> column & 1 ? value : 0;
        }
        next_dy = decltype(next_dy)(dy);
        next_y = decltype(next_y)(y);
        if (unit < band.top) continue;
        const auto rows = next_x;
        next_x = decltype(next_x)(x);
#pragma unroll
        for (int row = 0; row < W::kOut; ++row) {
          const Row of_x(rows.values[row], dx.Present(), norm_before,
                         MakeActivation<Before>(args.prologue.alpha));
          BothGradients<W>(window, row, of_x, weights, dw, dx, sums);
        }
      }
    }
  }
  WriteTaps<W::kTaps>(args, dw);
  if (Row::kSums) WritePart(sums, args.channels, norm.parts_of_sums);
}

}  // namespace jcc
