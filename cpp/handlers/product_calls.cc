// The calls of our matrix products: the Gram route's backward pass, and 1x1 layers with their epilogues.
#include "handlers/dense_conv.h"
#include "kernels/conv/gram_backward.h"

namespace jcc {
namespace {

void RequirePlainProduct(const Call& call) {
  Require(call.Find("x").type == DType::kBF16 && call.Number("groups") == 1,
          "our matrix products take one group of bfloat16");
}

GramBackwardArgs ReadGram(Call& call) {
  const int rows = CheckImage(call, "x");
  CheckImage(call, "g");
  RequirePlainProduct(call);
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

template <int kMostColumns>
Launcher Pointwise(Call& call) {
  const DenseConv conv(call);
  RequirePlainProduct(call);
  Require(conv.IsPointwise() && !call.Flag("wide") && !call.Has("moments"),
          "our matrix products take only a 1x1 window, and give no moments and no wider type");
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

Launcher PointwiseBackward(Call& call) {
  const DenseConv conv(call);
  RequirePlainProduct(call);
  ProductArgs args{static_cast<int>(Product(conv.x) / conv.ins), conv.ins};
  args.activation = call.GetActivation("prologue_");
  Require(conv.IsPointwise() && !call.Has("vectors"),
          "our matrix products go back only through a 1x1 window, and through no norm");
  args.sides[0] = {call.Take("y", DType::kBF16, conv.y), conv.outs};
  args.matrix = call.Take("w", DType::kBF16, conv.w);
  args.source = call.Take("x", DType::kBF16, conv.x);
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {conv.ins});
  args.residual = call.TakeIfGiven("residual", DType::kBF16, conv.x);
  args.out = call.Take("dx", DType::kBF16, conv.x);
  args.totals = call.Take<float>("sums", DType::kF32, {1, conv.ins});
  int parts = args.RowTiles();
  args.workspace = static_cast<float*>(call.TakeWorkspace(parts, conv.ins * sizeof(float)));
  Require(parts == args.RowTiles(), "our matrix products need a workspace for each tile's sums");
  return Bound(HopperProductBackward, args);
}

}  // namespace

std::vector<Kernel> ProductKernels() {
  return {{"gram_backward", "tile256", GramOnHopper<256>}, {"gram_backward", "tile128", GramOnHopper<128>},
          {"gram_backward", "mma", GramOnAmpere},          {"dense_fprop", "tile128", Pointwise<128>},
          {"dense_fprop", "tile256", Pointwise<256>},      {"summing_dgrad", "", PointwiseBackward}};
}

}  // namespace jcc
