// The steps and products of fprop and dgrad, which the schedules of narrow and of wide layers share.
#pragma once

#include <array>

#include "calls/halo_scheduling.h"

namespace jcc {

// One axis, from what is read to what is written.
struct Reading {
  int tap_step, spacing;
  int longest = 1;
  std::vector<std::vector<TapRun>> phases;  // The runs that each phase of the result takes.

  // Taps that are a whole patch apart share no pixel, so each gets a window of its own.
  Reading(const WindowAxis& axis, bool transposed, int patch_size);

  int Reach() const { return (longest - 1) * spacing; }  // Of a window, beyond its patch.
};

using Readings = std::array<Reading, 3>;

Readings ReadingsOf(const PatchSchedule& s, const int (&patch)[3]);

// Sets what is read and written, apart from the size of a window.
void SetImages(PatchSchedule& s);

// The pixels along an axis that one phase writes.
inline int PhaseSize(const PatchSchedule& s, int axis) {
  return CeilDiv(s.written[axis], s.written_strides[axis]);
}

// For windows that hold the first `channels` in turn. Returns whether the tables hold all steps.
bool FillTables(PatchSchedule& s, const Readings& axes, int channels);

// Whether less than half of so many places would hold a channel, where fewer places would do.
inline bool IsHalfEmpty(int places, int channels) {
  return places > kTermsPerProduct && places >= 2 * channels;
}

}  // namespace jcc
