// The calls of a norm over each pixel's channels.
#include "calls/call.h"
#include "kernels/channel_norm/args.h"

namespace jcc {
namespace {

constexpr int kAccessBytes = 16, kWarp = 32;

// A power of two within a warp, and whole warps beyond.
int LanesFor(int packs) {
  if (packs > kWarp) return CeilDiv(packs, kWarp) * kWarp;
  int lanes = 1;
  while (lanes < packs) lanes *= 2;
  return lanes;
}

// What both passes share.
struct ChannelNormCall {
  // `like_y` names the array that has the type of y.
  ChannelNormCall(Call& call, const std::string& like_y, int resident_blocks)
      : x(call.Leading("x", 2)), y_type(call.Leading(like_y, 2).type), wide(AccumulatorType(x.type)) {
    const int64_t columns = x.shape.back(), groups = call.Number("groups");
    if (groups < 1 || columns % groups) throw std::runtime_error("the channels must be whole groups");
    if (wide != AccumulatorType(y_type)) throw Unsupported("x and y need the same accumulator");
    const int width = kAccessBytes / std::max(ItemSize(x.type), ItemSize(y_type));
    const int64_t channels = columns / groups;
    if (channels % width || channels / width > kBlockThreads || columns >= 1 << 27) {
      throw Unsupported("a norm's channels must fill a multiple of 16 bytes, and at most 4096");
    }
    const Activation activation = call.GetActivation();
    vectors = {static_cast<int64_t>(call.Number("formula_vectors")), columns};
    args.pixels = Product(x.shape) / columns;
    args.groups = groups;
    args.channels = channels;
    args.alpha = activation.alpha;
    args.x = call.Take("x", x.type, x.shape);
    if (vectors.front()) args.vectors = call.Take("vectors", wide, vectors);
    lanes = LanesFor(channels / width);
    blocks = std::clamp<int64_t>(call.Sms() * resident_blocks / groups, 1,
                                 CeilDiv(args.pixels, kBlockThreads / lanes));
    arguments = {x.type, y_type, width, lanes, Apply(call.GetCode("formula"), {wide}), activation.For(wide)};
  }

  Launch Run(const std::string& kernel) const {
    return {Instance("channel_norm/passes.cuh", kernel, arguments),
            {args.groups, blocks},
            {lanes, kBlockThreads / lanes},
            args};
  }

  const Array& x;
  const DType y_type, wide;
  Shape vectors;
  ChannelNormArgs args{};
  int lanes, blocks;
  std::vector<Argument> arguments;  // Of the kernel's template.
};

Launches Forward(Call& call) {
  ChannelNormCall norm(call, "y", kChannelNormForwardBlocks);
  norm.args.out = call.Take("y", norm.y_type, norm.x.shape);
  return {norm.Run("ChannelNormKernel")};
}

Launches Backward(Call& call) {
  ChannelNormCall norm(call, "dy", kResidentBlocks);
  ChannelNormArgs& args = norm.args;
  args.dy = call.Take("dy", norm.y_type, norm.x.shape);
  args.skip = call.TakeIfGiven("skip", norm.x.type, norm.x.shape);
  args.out = call.Take("dx", norm.x.type, norm.x.shape);
  norm.arguments.push_back(call.Has("skip"));
  const int rows = norm.vectors.front();
  if (!rows) return {norm.Run("ChannelNormBackwardKernel")};
  void* sums = call.Take("dvectors", norm.wide, norm.vectors);
  args.workspace = call.TakeWorkspace(norm.blocks, Product(norm.vectors) * ItemSize(norm.wide));
  return {norm.Run("ChannelNormBackwardKernel"),
          MergeParts(Reduced::Sums(norm.wide, rows), norm.wide,
                     {args.workspace, norm.blocks, norm.vectors.back(), sums})};
}

}  // namespace

std::vector<Kernel> ChannelNormKernels() {
  return {{"channel_norm", "", Forward}, {"channel_norm_backward", "", Backward}};
}

}  // namespace jcc
