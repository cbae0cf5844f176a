// What a timed search needs around a candidate. As kernels of ours they leave XLA nothing to compile.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

// Keeps the stream busy for `delay` ns, then writes the GPU's time in ns. The delay lets the host queue
// the work to be timed, so that launch overhead is not measured.
cudaError_t ReadClock(cudaStream_t stream, uint64_t delay, uint64_t* time);

// Keeps the stream busy for `duration` ns, and writes the longest time in ns for which the kernel did not
// run. It stops only when the GPU turns to another process.
cudaError_t FindLongestPause(cudaStream_t stream, uint64_t duration, uint64_t* pause);

// Uniform in [-scale, scale).
cudaError_t FillWithNoise(cudaStream_t stream, DType type, int64_t count, int seed, float scale, void* out);

// Cuts the data into `length` chunks, and gives each one's randomly weighted sum over the root of its size.
cudaError_t Digest(cudaStream_t stream, DType type, int64_t count, const void* data, int length, float* sums);

}  // namespace jcc
