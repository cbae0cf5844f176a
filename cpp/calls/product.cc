// The calls of our matrix products: the Gram strategy's backward pass, and 1x1 layers with their epilogues.
#include "calls/tensor_cores.h"
#include "kernels/product/args.h"

namespace jcc {
namespace {

constexpr DType kType = DType::kBF16;

void RequirePlainProduct(const Call& call) {
  Require(call.Find("x").type == kType && call.Number("groups") == 1,
          "our matrix products take one group of bfloat16");
}

// With `transposed`, the matrix has a row for each column of the product.
Launch OnHopper(const KernelSource& source, const ProductArgs& args, int panels, bool transposed,
                bool has_residual) {
  auto tiles = [](const void* data, int rows, int columns, int tile_rows) {
    return Tiles{data, {columns, rows}, {kPanel, tile_rows}, {1, 1}};
  };
  ProductParams p{};
  p.args = args;
  std::vector<Tiles> maps;
  int terms = 0;
  for (const ProductArgs::Side& side : args.sides) {
    maps.push_back(tiles(side.data, args.rows, side.width, kProductTileRows));
    terms += side.width;
    p.steps += CeilDiv(side.width, kPanel);
  }
  maps.push_back(
      tiles(args.matrix, transposed ? args.columns : terms, transposed ? terms : args.columns, kPanel));
  maps.push_back(tiles(args.residual, args.rows, args.columns, kProductTileRows));
  maps.push_back(tiles(args.out, args.rows, args.columns, kProductTileRows));

  const int result_bytes = panels * kTallBytes, most_bytes = (BlocksPerSm(panels) == 1 ? 208 : 96) * 1024;
  const int room = most_bytes - (has_residual ? result_bytes : 0);
  p.stages = std::min({p.steps, kMostProductStages, room / StageBytes(panels)});
  const int of_stages = p.stages * StageBytes(panels);
  p.result_offset = has_residual ? of_stages : 0;
  const int64_t blocks = CeilDiv(args.rows, kProductTileRows) * CeilDiv(args.columns, panels * kPanel);
  const int bytes = std::max(of_stages, p.result_offset + result_bytes) + kSwizzlePeriod;
  return {source, {blocks}, {kBlockThreads}, p, bytes, maps};
}

// A narrow result gets the narrowest tile.
Launch Forward(const ProductArgs& args, int most_columns, const Argument& activation, bool has_residual) {
  Require(most_columns == 2 * kPanel || args.columns >= most_columns, "a wide tile needs a wide result");
  const int panels = args.columns <= kPanel ? 1 : most_columns / kPanel;
  return OnHopper(Instance("product/forward.cuh", "ProductKernel", {kType, panels, activation}), args, panels,
                  false, has_residual);
}

GramBackwardArgs ReadGram(Call& call) {
  const DType type = call.Leading("x", 2).type;
  const int rows = CheckImage(call, "x", type);
  CheckImage(call, "g", type);
  RequirePlainProduct(call);
  const int ins = Channels(call, "x"), outs = Channels(call, "g");
  const Shape narrow = call.Find("x").shape;
  Shape wide = narrow;
  wide.back() = outs;
  return {rows,
          ins,
          outs,
          call.Take("g", kType, wide),
          call.Take("x", kType, narrow),
          call.Take("matrix", kType, {outs + 2 * ins, ins}),
          call.Take<float>("shift", DType::kF32, {ins}),
          call.Take("dx", kType, narrow)};
}

Launches GramOnAmpere(Call& call) {
  RequireAmpere(call);
  const GramBackwardArgs args = ReadGram(call);
  const int columns = args.channels_in <= 64 ? 64 : 128;
  return {{Instance("product/gram_backward.cuh", "GramBackwardKernel", {columns}),
           {CeilDiv(args.rows, kGramRows) * CeilDiv(args.channels_in, columns)},
           {kBlockThreads},
           args,
           kGramStages * GramStageBytes(columns)}};
}

template <int kMostColumns>
Launches GramOnHopper(Call& call) {
  RequireHopper(call);
  const GramBackwardArgs gram = ReadGram(call);
  ProductArgs args{static_cast<int>(gram.rows), gram.channels_in};
  args.sides[0] = {gram.g, gram.channels_out};
  args.sides[1] = args.sides[2] = {gram.x, gram.channels_in};
  args.matrix = gram.matrix;
  args.shift = gram.shift;
  args.out = gram.dx;
  return {Forward(args, kMostColumns, "Identity<float>", false)};
}

template <int kMostColumns>
Launches Pointwise(Call& call) {
  const HopperConvolution conv(call, "x");
  RequirePlainProduct(call);
  Require(conv.IsPointwise() && !call.Flag("wide") && !call.Has("moments"),
          "our matrix products take only a 1x1 window, and give no moments and no wider type");
  const Activation activation = call.GetActivation();
  ProductArgs args{static_cast<int>(Product(conv.x) / conv.ins), conv.outs};
  args.sides[0] = {call.Take("x", kType, conv.x), conv.ins};
  args.matrix = call.Take("w", kType, conv.w);
  args.scale = call.TakeIfGiven<float>("scale", DType::kF32, {conv.outs});
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {conv.outs});
  args.residual = call.TakeIfGiven("residual", kType, conv.y);
  args.alpha = activation.alpha;
  args.out = call.Take("y", kType, conv.y);
  return {Forward(args, kMostColumns, activation.For(kType), call.Has("residual"))};
}

Launches PointwiseBackward(Call& call) {
  const HopperConvolution conv(call, "y");
  RequirePlainProduct(call);
  Require(conv.IsPointwise() && !call.Has("vectors"),
          "our matrix products go back only through a 1x1 window, and through no norm");
  const Activation activation = call.GetActivation("prologue_activation");
  ProductArgs args{static_cast<int>(Product(conv.x) / conv.ins), conv.ins};
  args.sides[0] = {call.Take("y", kType, conv.y), conv.outs};
  args.matrix = call.Take("w", kType, conv.w);
  args.source = call.Take("x", kType, conv.x);
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {conv.ins});
  args.residual = call.TakeIfGiven("residual", kType, conv.x);
  args.alpha = activation.alpha;
  args.out = call.Take("dx", kType, conv.x);
  const int tiles = CeilDiv(args.rows, kProductTileRows);
  int parts = tiles;
  args.workspace = static_cast<float*>(call.TakeWorkspace(parts, conv.ins * sizeof(float)));
  Require(parts == tiles, "our matrix products need a workspace for each tile's sums");
  return {OnHopper(Instance("product/backward.cuh", "ProductBackwardKernel", {kType, activation.For(kType)}),
                   args, kBackwardPanels, true, call.Has("residual")),
          MergeParts(Reduced::Sums(kType, 1), DType::kF32,
                     {args.workspace, parts, conv.ins, call.Take("sums", DType::kF32, {1, conv.ins})})};
}

}  // namespace

std::vector<Kernel> ProductKernels() {
  return {{"gram_backward", "tile256", GramOnHopper<256>}, {"gram_backward", "tile128", GramOnHopper<128>},
          {"gram_backward", "mma", GramOnAmpere},          {"dense_fprop", "tile128", Pointwise<128>},
          {"dense_fprop", "tile256", Pointwise<256>},      {"summing_dgrad", "", PointwiseBackward}};
}

}  // namespace jcc
