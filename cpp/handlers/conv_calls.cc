// The calls of our kernels for tensor cores. A convolution's arrays are named by their roles: x, w and y.
#include "handlers/call.h"
#include "kernels/conv/gram_backward.h"
#include "kernels/hopper/hopper.h"

namespace jcc {
namespace {

constexpr int64_t kMostPixels = 1 << 30, kMostChannels = 1 << 14;

void Require(bool holds, const std::string& limit) {
  if (!holds) throw Unsupported("except for depthwise convolution, " + limit);
}

// Returns the pixels of an image that these kernels take.
int CheckImage(const Call& call, const std::string& name) {
  const Array& image = call.Leading(name, 2);
  const int64_t channels = image.shape.back(), pixels = Product(image.shape) / channels;
  Require(image.type == DType::kBF16 && call.Number("groups") == 1 && channels % kHopperChannelMultiple == 0,
          "our kernels take one group of bfloat16, with channels in multiples of 8");
  Require(pixels < kMostPixels && channels <= kMostChannels, "our kernels take no image this large");
  return pixels;
}

void RequireHopper(const Call& call) {
  Require(call.Number("architecture") == kHopperArchitecture, "our fastest kernels need an sm90 GPU");
}

int Channels(const Call& call, const std::string& name) { return call.Find(name).shape.back(); }

GramBackwardArgs ReadGram(Call& call) {
  const int rows = CheckImage(call, "x");
  CheckImage(call, "g");
  const int ins = Channels(call, "x"), outs = Channels(call, "g");
  const Shape narrow = call.Find("x").shape;
  Shape wide = narrow;
  wide.back() = outs;
  return {rows,
          ins,
          outs,
          call.Take("g", DType::kBF16, wide),
          call.Take("x", DType::kBF16, narrow),
          call.Take("matrix", DType::kBF16, {outs + 2 * ins, ins}),
          call.Take<float>("shift", DType::kF32, {ins}),
          call.Take("dx", DType::kBF16, narrow)};
}

Launcher GramOnAmpere(Call& call) {
  Require(call.Number("architecture") >= kGramLeastArchitecture,
          "our kernels need tensor cores for bfloat16");
  return Bound(GramBackward, ReadGram(call));
}

// A narrow result gets the narrowest tile.
int TileColumns(int columns, int most) {
  Require(most == 128 || columns >= most, "a wide tile needs a wide result");
  return columns <= 64 ? 64 : most;
}

template <int kMostColumns>
Launcher GramOnHopper(Call& call) {
  RequireHopper(call);
  const GramBackwardArgs gram = ReadGram(call);
  ProductArgs args{static_cast<int>(gram.rows), gram.channels_in,
                   TileColumns(gram.channels_in, kMostColumns)};
  args.sides[0] = {gram.g, gram.channels_out};
  args.sides[1] = args.sides[2] = {gram.x, gram.channels_in};
  args.matrix = gram.matrix;
  args.shift = gram.shift;
  args.out = gram.dx;
  return Bound(HopperProduct, args);
}

struct Dense {
  WindowAxis axes[3];
  int rank, batch, ins, outs;
  Shape x, w, y;

  // Whether every axis has a window of so many adjacent taps, which moves one pixel at a time.
  bool HasTaps(int taps) const {
    return std::all_of(axes + 3 - rank, axes + 3, [&](const WindowAxis& axis) {
      return axis.kernel == taps && axis.stride == 1 && axis.dilation == 1;
    });
  }
};

Dense ReadDense(const Call& call) {
  RequireHopper(call);
  Require(!call.Flag("wide") && !call.Has("moments"), "our kernels give no moments and no wider type");
  CheckImage(call, "x");
  CheckImage(call, "y");
  Dense conv{};
  conv.rank = call.GetAxes(conv.axes);
  conv.batch = call.Find("x").shape.front();
  conv.ins = Channels(call, "x");
  conv.outs = Channels(call, "y");
  conv.x = ImageShape(conv.batch, conv.axes, conv.rank, &WindowAxis::input, conv.ins);
  conv.y = ImageShape(conv.batch, conv.axes, conv.rank, &WindowAxis::output, conv.outs);
  for (int i = 3 - conv.rank; i < 3; ++i) conv.w.push_back(conv.axes[i].kernel);
  conv.w.insert(conv.w.end(), {conv.ins, conv.outs});
  return conv;
}

template <int kMostColumns>
Launcher Pointwise(Call& call) {
  const Dense conv = ReadDense(call);
  auto is_unpadded = [](const WindowAxis& axis) { return axis.before == 0 && axis.input == axis.output; };
  Require(conv.HasTaps(1) && std::all_of(conv.axes, conv.axes + 3, is_unpadded),
          "our kernels take only some 1x1 and 3x3 windows");
  ProductArgs args{static_cast<int>(Product(conv.x) / conv.ins), conv.outs,
                   TileColumns(conv.outs, kMostColumns)};
  args.sides[0] = {call.Take("x", DType::kBF16, conv.x), conv.ins};
  args.matrix = call.Take("w", DType::kBF16, conv.w);
  args.scale = call.TakeIfGiven<float>("scale", DType::kF32, {conv.outs});
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {conv.outs});
  args.residual = call.TakeIfGiven("residual", DType::kBF16, conv.y);
  args.activation = call.GetActivation();
  args.out = call.Take("y", DType::kBF16, conv.y);
  return Bound(HopperProduct, args);
}

template <bool kTransposed>
Launcher Halo(Call& call) {
  const Dense conv = ReadDense(call);
  const WindowAxis& depth = conv.axes[0];
  Require(conv.rank > 1 && conv.HasTaps(3) && depth.input == depth.output && depth.before == depth.kernel / 2,
          "our kernels take only some 1x1 and 3x3 windows");
  Require(!call.Has("scale") && !call.Has("bias") && !call.Has("residual") &&
              call.GetActivation().kind == ActivationKind::kIdentity,
          "our 3x3 kernel has no epilogue");
  HaloArgs args{conv.batch};
  args.channels_read = kTransposed ? conv.outs : conv.ins;
  args.channels_written = kTransposed ? conv.ins : conv.outs;
  Require((args.channels_read == 32 || args.channels_read == 64) &&
              args.channels_written % HaloChannelsPerBlock(depth.kernel) == 0,
          "our 3x3 kernel reads 32 or 64 channels, and writes a multiple of 64, or of 32 in 3D");
  for (int i = 0; i < 3; ++i) {
    const WindowAxis& axis = conv.axes[i];
    const WindowAxis mirrored{axis.output, axis.input, axis.kernel, 1, axis.kernel - 1 - axis.before, 1};
    args.axes[i] = kTransposed ? mirrored : axis;
  }
  args.transposed = kTransposed;
  args.cores = call.Cores();
  void *x = call.Take("x", DType::kBF16, conv.x), *y = call.Take("y", DType::kBF16, conv.y);
  args.in = kTransposed ? y : x;
  args.kernel = call.Take("w", DType::kBF16, conv.w);
  args.out = kTransposed ? x : y;
  return Bound(HaloConvolve, args);
}

}  // namespace

std::vector<Kernel> ConvKernels() {
  return {{"gram_backward", "tile256", GramOnHopper<256>},
          {"gram_backward", "tile128", GramOnHopper<128>},
          {"gram_backward", "mma", GramOnAmpere},
          {"dense_fprop", "tile128", Pointwise<128>},
          {"dense_fprop", "tile256", Pointwise<256>},
          {"dense_fprop", "halo", Halo<false>},
          {"dense_dgrad", "halo", Halo<true>}};
}

}  // namespace jcc
