// The calls of the product whose operands go straight into registers: tiny layers, narrow 1x1 ones, and
// stems.
#include "calls/tensor_cores.h"
#include "kernels/product/args.h"

namespace jcc {
namespace {

constexpr int kMostShares = 16;
// Its warps share no operands, so with more work for each SM a tiled kernel is faster.
constexpr int kMostStepsOfAnSm = 96;
constexpr int kMostNarrowColumns = 64, kMostGatedColumns = 512;
// A stem loads each term by itself, so with more a tiled kernel is faster.
constexpr int kMostStemTerms = 160;

class DirectCall : public Convolution {
 public:
  explicit DirectCall(Call& call) : Convolution(call, "x"), call_(call) {
    RequireAmpere(call);
    RequireRoundedWeights(call);
    rows = CheckImage(call, "y", type);
    const WindowAxis &depth = axes[0], &height = axes[1], &width = axes[2];
    const bool is_flat = depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.before == 0;
    Require(groups == 1 && is_flat && outs % 8 == 0,
            "the direct kernel takes one group in 1D or 2D, with outputs in multiples of 8");
    Require(ItemSize(type) == 2 || !call.Flag("exact"), "the direct kernel multiplies float32 in TF32");
    Require(!call.Flag("wide") && !call.Has("moments"),
            "the direct kernel gives no moments and no wider type");
    auto span = [](const WindowAxis& a) {
      return a.input + std::abs(a.before) + 1.0 * a.output * a.stride + 1.0 * a.kernel * a.dilation;
    };
    // A step beyond the last still works out its addresses.
    const double most_terms = 1.0 * height.kernel * width.kernel * ins + kMostShares * kDirectStepBytes;
    Require(std::max({span(height), span(width), most_terms * outs, Product(x) / 1.5}) < 1 << 30,
            "the direct kernel takes no image or kernel this large");
    terms = Product(w) / outs;
  }

  // Of the result, where each has `tiles` of 8 columns.
  int64_t Parts(int tiles) const { return CeilDiv(rows, kDirectRows) * CeilDiv(outs, 8 * tiles); }
  int NarrowTiles() const { return outs <= 16 ? 2 : outs <= 32 ? 4 : 8; }
  int Steps() const { return CeilDiv(int64_t{terms} * ItemSize(type), kDirectStepBytes); }

  Launch Take(const char* input, int tiles, int shares) {
    const Activation activation = call_.GetActivation();
    const DirectArgs args{axes[1],
                          axes[2],
                          rows,
                          terms,
                          outs,
                          Divisor(ins),
                          Divisor(axes[2].kernel),
                          Divisor(axes[2].output),
                          Divisor(axes[1].output),
                          Divisor(CeilDiv(outs, 8 * tiles)),
                          call_.Take("x", type, x),
                          call_.Take("w", type, w),
                          call_.TakeIfGiven<float>("gate", DType::kF32, {1, batch, ins}),
                          call_.TakeIfGiven<float>("scale", DType::kF32, {outs}),
                          call_.TakeIfGiven<float>("bias", DType::kF32, {outs}),
                          call_.TakeIfGiven("residual", type, y),
                          static_cast<float>(activation.alpha),
                          call_.Take("y", type, y)};
    const int warps = DirectWarps(shares), bytes_of_sums = kDirectRows * 8 * tiles * sizeof(float);
    return {Instance("product/direct.cuh", "DirectKernel",
                     {type, Apply(input, {type}), tiles, shares, activation.For(type)}),
            {CeilDiv(Parts(tiles) * shares, warps)},
            {warps * 32},
            args,
            shares > 1 ? warps * bytes_of_sums : 0};
  }

  int rows, terms;

 private:
  Call& call_;
};

Launches Tiny(Call& call) {
  DirectCall conv(call);
  CheckImage(call, "x", conv.type);
  Require(call.Has("scale") && ItemSize(conv.type) == 2,
          "the direct kernel is for half types with a fixed norm");
  Require(conv.Parts(4) * conv.Steps() <= kMostStepsOfAnSm * call.Sms(),
          "the direct kernel is for tiny layers");
  const int tiles = conv.Parts(2) <= call.Sms() || conv.outs <= 16 ? 2 : 4;
  int shares = 1;
  while (shares < kMostShares && 2 * shares <= conv.Steps() &&
         2 * shares * conv.Parts(tiles) <= ResidentDirectWarps(false, tiles) * call.Sms()) {
    shares *= 2;
  }
  return {conv.Take("Windows", tiles, shares)};
}

Launches Narrow(Call& call) {
  DirectCall conv(call);
  CheckImage(call, "x", conv.type);
  const int most = call.Has("gate") ? kMostGatedColumns : call.Has("scale") ? kMostNarrowColumns : 0;
  Require(conv.IsPointwise() && conv.outs <= most,
          "the direct kernel is for narrow 1x1 layers with a fixed norm or a gate");
  const int tiles = conv.NarrowTiles();
  // Sharing the terms gives a small image enough warps.
  const int shares =
      conv.Steps() >= 8 && conv.Parts(tiles) < ResidentDirectWarps(true, tiles) * call.Sms() ? 2 : 1;
  return {conv.Take("Pixels", tiles, shares)};
}

Launches Stem(Call& call) {
  DirectCall conv(call);
  Require(call.Has("scale") && conv.ins * ItemSize(conv.type) < kPieceBytes && conv.terms <= kMostStemTerms &&
              conv.outs <= kMostNarrowColumns,
          "the direct kernel is for narrow stems of a few channels with a fixed norm");
  return {conv.Take("StemWindows", conv.NarrowTiles(), 1)};
}

}  // namespace

std::vector<Kernel> DirectKernels() {
  return {{"dense_fprop", "direct", Tiny},
          {"dense_fprop", "narrow", Narrow},
          {"dense_fprop", "stem", Stem},
          {"gated_fprop", "", Narrow}};
}

}  // namespace jcc
