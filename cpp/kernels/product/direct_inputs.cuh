// The ways in which a thread of the direct kernel loads its rows of the product.
#pragma once

#include "kernels/common/pack.cuh"
#include "kernels/product/args.h"

namespace jcc {

constexpr int kOwnRows = kDirectRows / 8;  // A thread has every eighth row.

template <typename T>
constexpr int kPiece = kPieceBytes / sizeof(T);  // A thread's terms of one step.

template <typename T>
struct DirectStep {
  Pack<T, kPiece<T>> rows[kOwnRows];
};

// In each kind of input, rows beyond the last repeat it.
__device__ inline int OwnRow(const DirectArgs& args, int first_row, int i) {
  return min(first_row + 8 * i, args.rows - 1);
}

// The windows of a thread's rows.
template <typename T>
class Windows {
 public:
  static constexpr bool kIsNarrow = false, kHasWholePieces = true;

  __device__ __forceinline__ Windows(const DirectArgs& args, int first_row) : args_(args) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      uint32_t sample = OwnRow(args, first_row, i);
      left_[i] = args.outputs_across.Take(sample) * args.width.stride - args.width.before;
      top_[i] = args.outputs_down.Take(sample) * args.height.stride - args.height.before;
      start_[i] =
          ((sample * args.height.input + top_[i]) * args.width.input + left_[i]) * args.channels_in.value;
    }
  }

  __device__ __forceinline__ DirectStep<T> Load(int term) const {
    DirectStep<T> step;
    LoadTerms(term, step.rows);
    return step;
  }

  __device__ void ApplyGate(int, DirectStep<T>&) const {}

 protected:
  // V terms of one tap, from `term` on.
  template <int V>
  __device__ __forceinline__ void LoadTerms(int term, Pack<T, V> (&rows)[kOwnRows]) const {
    uint32_t tap = term;
    const int channel = args_.channels_in.Take(tap),
              across = args_.taps_across.Take(tap) * args_.width.dilation;
    const uint32_t down = tap * args_.height.dilation;
    const uint32_t offset = (down * args_.width.input + across) * args_.channels_in.value + channel;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const bool exists = term < args_.terms && Within(top_[i] + down, args_.height.input) &&
                          Within(left_[i] + across, args_.width.input);
      rows[i] = Pack<T, V>::LoadOrZero(exists, static_cast<const T*>(args_.x) + (start_[i] + offset));
    }
  }

  const DirectArgs& args_;

 private:
  uint32_t start_[kOwnRows];  // It wraps around where a window starts in the padding.
  int top_[kOwnRows], left_[kOwnRows];
};

// The same for a stem, whose few channels fill no piece. Each term is a load of its own.
template <typename T>
class StemWindows : public Windows<T> {
 public:
  static constexpr bool kIsNarrow = true, kHasWholePieces = false;
  using Windows<T>::Windows;

  __device__ __forceinline__ DirectStep<T> Load(int term) const {
    DirectStep<T> step{};
    if (term >= this->args_.terms) return step;
    Pack<T, 1> of_terms[kPiece<T>][kOwnRows];
#pragma unroll
    for (int v = 0; v < kPiece<T>; ++v) this->LoadTerms(term + v, of_terms[v]);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      step.rows[i] = step.rows[i].Map([&](float, int v) { return of_terms[v][i][0]; });
    return step;
  }
};

// The rows of a narrow 1x1 layer, which may have a gate.
template <typename T>
class Pixels {
 public:
  static constexpr bool kIsNarrow = true, kHasWholePieces = true;

  __device__ __forceinline__ Pixels(const DirectArgs& args, int first_row)
      : args_(args), first_row_(first_row) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      of_gate_[i] =
          args.outputs_down.Divide(args.outputs_across.Divide(OwnRow(args, first_row, i))) * args.terms;
    }
  }

  __device__ __forceinline__ DirectStep<T> Load(int term) const {
    DirectStep<T> step;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const uint32_t offset = OwnRow(args_, first_row_, i) * args_.terms + term;
      step.rows[i] = step.rows[i].LoadOrZero(term < args_.terms, static_cast<const T*>(args_.x) + offset);
    }
    return step;
  }

  // It rounds as a pass of its own would.
  __device__ __forceinline__ void ApplyGate(int term, DirectStep<T>& step) const {
    if (!args_.gate || term >= args_.terms) return;
    Pack<float, kPiece<T>> gate;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (i == 0 || of_gate_[i] != of_gate_[i - 1]) gate = gate.Load(args_.gate + (of_gate_[i] + term));
      step.rows[i] = step.rows[i].Map([&](float x, int v) { return x * gate[v]; });
    }
  }

 private:
  const DirectArgs& args_;
  int first_row_;
  uint32_t of_gate_[kOwnRows];
};

}  // namespace jcc
