// The passes of a norm and of a gate after it. _passes/norm.py and _passes/gate.py define them.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

enum CorrectionRow { kOffset, kSlope, kCorrectionRows };
enum GateRow { kFactor, kAddend };

constexpr int kMomentFields = 3, kNormSums = 2, kGateSums = 5;
constexpr int kNormAccessBytes = 16;

// Data is `samples` matrices of (rows, columns). If no operand or result is per sample, the whole batch is
// one matrix. A row holds one pixel, or several when that lets odd channel counts use wide accesses.
// Values for each channel have the accumulator's type.
struct NormArgs {
  DType type;
  Tiling tiling;
  int64_t rows, columns, channels;
  int samples = 1;
  bool per_sample;  // Of the vectors and the correction, which are otherwise shared.
  Activation activation;
  bool inplace;  // In the backward passes, x holds the forward output.

  const void* x;
  const void* dy;
  const void* vectors;
  const void* correction;
  const void* residual;  // May be null.
  const void* gate;      // May be null. (1, samples, channels), or with 2 rows in the backward pass.
  const void* skip;      // May be null, and must be with a gate. A further gradient of x.
  const bool* mask;      // May be null. One value per row, or at a width of 1 per element.
  bool mask_per_row;

  void* out;        // y, g or dx. May be the same memory as x or dy.
  void* reduced;    // (fields, samples, channels)
  void* workspace;  // tiling.blocks parts of PartBytes.

  int64_t PartBytes(int fields) const { return fields * samples * columns * ItemSize(AccumulatorType(type)); }
};

// Sets the rows, the columns and the tiling, for so many pixels in each matrix.
void DivideNorm(NormArgs& args, int64_t pixels, bool masked, int cores);

cudaError_t NormStatistics(cudaStream_t stream, const NormArgs& args);
cudaError_t NormApply(cudaStream_t stream, const NormArgs& args);
cudaError_t NormBackwardReduce(cudaStream_t stream, const NormArgs& args);
cudaError_t NormBackwardApply(cudaStream_t stream, const NormArgs& args);
cudaError_t GateSqueeze(cudaStream_t stream, const NormArgs& args);
cudaError_t GateBackwardReduce(cudaStream_t stream, const NormArgs& args);

}  // namespace jcc
