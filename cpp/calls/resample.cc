// The call of resampling.
#include "calls/call.h"
#include "kernels/resample/args.h"

namespace jcc {
namespace {

constexpr int kAccessBytes = 16, kMostLanes = 32, kLoadsInFlight = 8, kMostPixels = 4;
constexpr int64_t kMostElements = 1 << 30;

ResampledAxis TakeAxis(Call& call, const std::string& table, int64_t input) {
  const Shape& shape = call.Find(table).shape;
  const int64_t output = shape.at(0), taps = shape.at(1);
  if (output < 1 || taps < 1) throw std::runtime_error(table + " is empty");
  if (output * taps >= kMostElements) throw Unsupported("resampling needs fewer than 2^30 taps on an axis");
  return {static_cast<int>(input), static_cast<int>(output), static_cast<int>(taps),
          call.Take<Tap>(table, DType::kU32, {output, taps, 2})};
}

// How many taps along an axis a thread loads together. An axis that shrinks little has few for most outputs,
// as in the gradient of padding, whatever its edges have. The room for more is better spent on further
// pixels.
int RunOf(const ResampledAxis& axis, int most) {
  const int run = axis.taps > 2 && 2 * axis.input >= 3 * axis.output ? 4 : std::min(axis.taps, 2);
  return std::min(run, most);
}

Launches Resample(Call& call) {
  const Array& x = call.Leading("x", 3);
  const int rank = x.shape.size() - 2;
  if (rank > 3 || x.type == DType::kF64) throw Unsupported("resampling takes 1 to 3 axes, and no float64");
  const int64_t batch = x.shape.front(), channels = x.shape.back();
  const char* const tables[] = {"depth", "height", "width"};
  ResampledAxis axes[3];
  Shape y = x.shape;
  for (int i = 0; i < 3; ++i) {
    const int dimension = i + rank - 2;
    axes[i] = TakeAxis(call, tables[i], dimension > 0 ? x.shape[dimension] : 1);
    if (dimension > 0) {
      y[dimension] = axes[i].output;
    } else if (axes[i].output != 1) {
      throw std::runtime_error(std::string(tables[i]) + " must be of one pixel");
    }
  }
  if (std::max({Product(x.shape) / channels, Product(y) / channels, channels}) >= kMostElements) {
    throw Unsupported("resampling needs fewer than 2^30 pixels and channels");
  }
  const auto& [depth, height, width] = axes;
  const int wide = RunOf(width, kLoadsInFlight);
  const int high = RunOf(height, kLoadsInFlight / wide);
  const int pixels = std::min(kMostPixels, kLoadsInFlight / (high * wide));
  const Divisor across(CeilDiv(width.output, pixels));
  const ResampleArgs args{static_cast<int>(channels),
                          {depth, height, width},
                          across,
                          Divisor(height.output),
                          Divisor(depth.output),
                          static_cast<uint32_t>(batch * depth.output * height.output * across.value),
                          call.Take("x", x.type, x.shape),
                          call.Take("y", x.type, y)};
  Tiling tiling = Tiling::Across(channels, ItemSize(x.type), kAccessBytes, kMostLanes);
  tiling.blocks = std::min<int64_t>(CeilDiv(args.count, tiling.BlockRows()), kMostBlocks);
  return {{Instance("resample/resample.cuh", "ResampleKernel", {x.type, tiling.width, pixels, high, wide}),
           tiling.Grid(channels), tiling.Block(), args}};
}

}  // namespace

std::vector<Kernel> ResampleKernels() { return {{"resample", "", Resample}}; }

}  // namespace jcc
