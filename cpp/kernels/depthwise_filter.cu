// Depthwise wgrad. A thread owns up to K taps of one kernel row, and sums them over its part of the strips.
#include "kernels/depthwise.cuh"

namespace jcc {
namespace {

struct Problem {
  DepthwiseArgs args;
  Strips strips;
  int groups_per_row, groups;  // Of K taps.
  // Part p takes strips p * part_step + i * strip_step.
  uint32_t part_step, strip_step, strips_per_part;
};

template <typename T, int V, int S, int K>
__global__ void __launch_bounds__(kBlockThreads, K <= 3 && S != 2 ? 3 : 2)
    DepthwiseFilterKernel(const __grid_constant__ Problem p) {
  const DepthwiseArgs& args = p.args;
  const DepthwiseAxis &depth = args.axes[0], &height = args.axes[1], &width = args.axes[2];
  const int column = FirstColumn<V>(), channels = args.channels;
  const int worker = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.y + threadIdx.y;
  const int part = worker / p.groups, tap_row = worker % p.groups / p.groups_per_row;
  const int first_tap = worker % p.groups_per_row * K;
  if (column >= channels || part >= args.parts) return;
  const int depth_offset = tap_row / height.kernel * depth.dilation - depth.before;
  const int height_offset = tap_row % height.kernel * height.dilation - height.before;
  const int width_offset = first_tap * width.dilation - width.before;

  float sums[K][V] = {};
  uint32_t index = part * p.part_step;
#pragma unroll 1
  for (uint32_t done = 0; done < p.strips_per_part && index < p.strips.count; ++done, index += p.strip_step) {
    const Strip strip = p.strips[index];
    const int d = strip.depth * depth.stride + depth_offset, h = strip.height * height.stride + height_offset;
    if (!Within(d, depth.input) || !Within(h, height.input)) continue;
    const int64_t row = (int64_t{strip.sample} * depth.input + d) * height.input + h;
    const Run<T, V, S, K> x(static_cast<const T*>(args.a) + row * width.input * channels + column,
                            width.input, channels, strip.first * width.stride + width_offset, width.dilation,
                            width.stride);
    const T* dy_row =
        static_cast<const T*>(args.b) + (p.strips.FirstPixel(strip) - strip.first) * channels + column;
    const Run<T, V, 1, 1> dy(dy_row, width.output, channels, strip.first, width.dilation, 1);
    x.ForEachProduct(
        [&](int output, int tap, int v, float value) { sums[tap][v] += value * dy.inputs[output][v]; });
  }

  const int64_t row = int64_t{part} * depth.kernel * height.kernel + tap_row;
  float* target = args.workspace + (row * width.kernel + first_tap) * channels + column;
#pragma unroll
  for (int tap = 0; tap < K; ++tap) {
    if (first_tap + tap < width.kernel) Pack<float, V>::Round(sums[tap]).Store(target + tap * channels);
  }
}

template <typename T, int V, int S, int K>
void Launch(cudaStream_t stream, const DepthwiseArgs& args) {
  const auto& [depth, height, width] = args.axes;
  const Strips strips(args.batch, depth.output, height.output, width.output, width.dilation);
  const int groups_per_row = (width.kernel + K - 1) / K,
            groups = depth.kernel * height.kernel * groups_per_row;
  const uint32_t parts = args.parts, strips_per_part = (strips.count + parts - 1) / parts;
  const dim3 block = args.tiling.Block();
  // Adjacent strips share rows in the L1 cache: give them to a block's parts, or to a part that fills it.
  const bool consecutive = 2 * groups > static_cast<int>(block.y);
  const Problem problem{args,
                        strips,
                        groups_per_row,
                        groups,
                        consecutive ? strips_per_part : 1,
                        consecutive ? 1 : parts,
                        strips_per_part};
  constexpr uint32_t kMaxGridRows = 65535;
  const uint32_t blocks = (parts * groups + block.y - 1) / block.y;
  const dim3 grid(args.tiling.Grid(args.channels).x, std::min(blocks, kMaxGridRows),
                  (blocks - 1) / kMaxGridRows + 1);
  DepthwiseFilterKernel<T, V, S, K><<<grid, block, 0, stream>>>(problem);
  const int64_t weights = int64_t{depth.kernel} * height.kernel * width.kernel * args.channels;
  MergeParts<Sums<float, 1>, T>(stream, args.workspace, parts, weights, args.out);
}

}  // namespace

// _routes/depthwise.py sizes `parts` by the same choice of K.
cudaError_t DepthwiseWgrad(cudaStream_t stream, const DepthwiseArgs& args) {
  return ForTypeAndWidth<kDepthwiseAccessBytes>(args.type, args.tiling.width, [&](auto element, auto lanes) {
    using T = decltype(element);
    constexpr int V = lanes();
    const int stride = args.axes[2].stride, taps = args.axes[2].kernel;
    if (stride > 2) return Launch<T, V, kAnyStride, 1>(stream, args);
    if (stride == 2) return taps <= 3 ? Launch<T, V, 2, 3>(stream, args) : Launch<T, V, 2, 5>(stream, args);
    if (taps <= 3) return Launch<T, V, 1, 3>(stream, args);
    return taps <= 5 ? Launch<T, V, 1, 5>(stream, args) : Launch<T, V, 1, 7>(stream, args);
  });
}

}  // namespace jcc
