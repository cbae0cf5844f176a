#include "calls/halo_scheduling.h"

namespace jcc {
namespace {

constexpr int kTileColumns = 8, kLeastStages = 3, kColumnMultiple = 32;
constexpr int kLeastFloat32Stages = 2;
constexpr int kLeastPixelsPerBlock = 256;  // With fewer, a block's sums cost more to merge than to make.
constexpr double kCyclesPerTile = 300, kPrologueSlowdown = 1.6;
constexpr int kCyclesPerLoadedColumn = 4;

bool SetTaps(FilterSchedule::Taps& taps, const WindowAxis& axis, int most_taps) {
  const std::vector<TapRun> runs = RunsOf(axis, most_taps);
  if (runs.size() > FilterSchedule::kMostRuns) return false;
  taps = {TapStep(axis), TapSpacing(axis), 1, static_cast<int>(runs.size())};
  std::copy(runs.begin(), runs.end(), taps.runs);
  for (const TapRun& run : runs) taps.longest = std::max(taps.longest, run.count);
  return true;
}

// Tiles cover the rows of x that any tap of a run reads. They skip padding, but leave out no row of dy.
int RowsToCover(FilterSchedule& s) {
  const WindowAxis& axis = s.shape.axes[1];
  const int reach = (s.down.longest - 1) * s.down.spacing;
  int rows = axis.output;
  for (int i = 0; i < s.down.run_count; ++i) {
    const int origin = s.down.runs[i].origin;
    s.skipped_rows[i] = std::clamp<int>(CeilDiv(-origin, axis.stride), 0, reach);
    const int end = std::min<int>(axis.output + reach, CeilDiv(axis.input - origin, axis.stride));
    rows = std::max(rows, end - s.skipped_rows[i]);
  }
  return rows;
}

// The largest multiple of `unit` that is needed to cut `size` into as few parts as `most` allows.
int EvenPart(int size, int most, int unit) {
  return CeilDiv(CeilDiv(size, CeilDiv(size, most)), unit) * unit;
}

// Sets the size of the tiles and of their windows.
bool Arrange(FilterSchedule& s, Arrangement arrangement, int pixels) {
  const int width = s.dy.image[2], all_rows = RowsToCover(s),
            reach = (s.across.longest - 1) * s.across.spacing;
  if (arrangement == Arrangement::kWholeRows) {
    // dy's rows are as long as those of x, and end in zeros.
    for (int i = 0; i < s.across.run_count; ++i)
      s.dy.columns =
          std::max(s.dy.columns, width + NeededReach(s.x, 2, width, s.across.runs[i], s.across.spacing));
    if (s.dy.columns > pixels) return false;
    s.x.rows = EvenPart(all_rows, pixels / s.dy.columns, 1);
    s.x.columns = s.dy.columns;
    s.x.zeros = kTermsPerProduct + reach;
    s.dy.zeros = kTermsPerProduct;
  } else {
    const bool is_line = arrangement == Arrangement::kLine;
    s.x.rows = is_line ? 1 : EvenPart(all_rows, pixels / kTileColumns, 2);
    s.dy.columns = is_line ? EvenPart(width, pixels, kTermsPerProduct) : kTileColumns;
    s.x.columns = s.dy.columns + reach;
  }
  s.x_pitch = arrangement == Arrangement::kStrip ? s.x.columns : kTileColumns;
  s.dy.rows = s.x.rows + (s.down.longest - 1) * s.down.spacing;
  s.tiles = Covering({s.dy.image[0], all_rows, width}, {1, s.x.rows, s.dy.columns});
  return true;
}

bool SetStages(FilterSchedule& s) {
  if (!s.shape.Converts()) {
    s.stages = std::min(kMostStages, (s.shape.shared_bytes - s.overhang) / s.StageBytes());
    return s.stages >= kLeastStages;
  }
  // Most of the memory goes to the stages that hide the time of a fetch.
  s.stages = s.kConvertedStages;
  s.float32_stages = std::min(
      kMostStages, (s.shape.shared_bytes - SwizzledRoom(s.OperandBytes())) / s.StageBytes(sizeof(float)));
  return s.float32_stages >= kLeastFloat32Stages;
}

void Consider(Fastest<FilterSchedule>& fastest, const HaloShape& shape, Arrangement arrangement,
              int tile_pixels, int in_chunk, int out_chunk) {
  const auto& [depth, height, width] = shape.axes;
  const bool is_line = arrangement == Arrangement::kLine;
  FilterSchedule s{shape};
  if (!SetTaps(s.down, height, is_line ? 1 : s.MostColumns(shape.is_hopper) / out_chunk)) return;
  s.columns = CeilDiv(s.down.longest * out_chunk, kColumnMultiple) * kColumnMultiple;
  const int taps_per_product = kProductRows / in_chunk;
  if (!SetTaps(s.across, width,
               s.kAddingGroups * s.ProductsPerGroup(s.columns, shape.is_hopper) * taps_per_product))
    return;

  s.x = {0,
         0,
         in_chunk,
         {depth.stride, height.stride, width.stride},
         {depth.input, height.input, width.input},
         shape.groups * shape.ins};
  s.dy = {0, 0, out_chunk, {1, 1, 1}, {depth.output, height.output, width.output}, s.AllOuts()};
  if (!Arrange(s, arrangement, tile_pixels)) return;
  if (s.down.longest == 1) s.down.spacing = 0;
  if (s.across.longest == 1) s.across.spacing = 0;
  if (!CanFetch(shape, s.x) || !CanFetch(shape, s.dy)) return;
  s.overhang = std::max((taps_per_product - 1) * s.across.spacing * s.x.PixelBytes(),
                        s.down.spacing * s.dy.columns * s.dy.PixelBytes());
  if (!SetStages(s)) return;

  s.jobs = s.across.run_count * s.down.run_count * depth.kernel * CeilDiv(shape.ins, in_chunk) *
           CeilDiv(shape.outs, out_chunk) * shape.groups;
  const int tiles = s.TileCount();
  s.blocks =
      std::clamp<int>(shape.sms / s.jobs, 1, CeilDiv(tiles, CeilDiv(kLeastPixelsPerBlock, s.TilePixels())));
  const int turns = CeilDiv(s.TilePixels(), kTermsPerProduct),
            products = CeilDiv(s.across.longest, taps_per_product);
  const double busy =
      BusyCycles(shape, turns * products, s.columns, s.x.Bytes(shape.itemsize) + s.dy.Bytes(shape.itemsize));
  // Without wgmma a warpgroup waits for each of its own loads, however idle the others are.
  const int in_turn =
      shape.is_hopper ? 0 : turns * CeilDiv(products, s.kAddingGroups) * s.columns * kCyclesPerLoadedColumn;
  const double cycles =
      std::max({busy, 1.0 * in_turn,
                ConvertingCycles(shape, s.x) * (shape.has_prologue ? kPrologueSlowdown : 1) +
                    ConvertingCycles(shape, s.dy)}) +
      kCyclesPerTile * (1 + shape.Converts());
  s.cycles = cycles * (CeilDiv(tiles, s.blocks) + 1) * CeilDiv(s.jobs, shape.sms);
  fastest.Consider(s, s.cycles);
}

}  // namespace

std::optional<FilterSchedule> ScheduleFilter(const HaloShape& shape) {
  if (!HasModestAxes(shape)) return {};
  Fastest<FilterSchedule> fastest;
  for (const Arrangement arrangement : kArrangements) {
    // Whole rows multiply pixels beyond their ends with zeros, and only float32 mends what a NaN does there.
    if (arrangement == Arrangement::kWholeRows && !(shape.Converts() && shape.is_hopper)) continue;
    for (const int pixels : {512, 256, 192, 128, 96, 80, 64, 32}) {
      for (const int in_chunk : {64, 32, 16}) {
        for (const int out_chunk : {64, 32, 16})
          Consider(fastest, shape, arrangement, pixels, in_chunk, out_chunk);
      }
    }
  }
  return fastest.schedule;
}

}  // namespace jcc
