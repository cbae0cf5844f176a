#include <algorithm>

#include "kernels/common/reduce.cuh"
#include "kernels/trial/trial.h"

namespace jcc {
namespace {

constexpr int kThreads = 1024, kMostNoiseBlocks = 1024, kDigestSeed = 99;

__device__ uint64_t Now() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ float Noise(uint32_t index, uint32_t seed) {
  uint32_t bits = index + seed * 0x9e3779b9u;
  bits = (bits ^ bits >> 15) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return (bits >> 8) * 0x1p-23f - 1;
}

__global__ void ClockKernel(uint64_t delay, uint64_t* time) {
  const uint64_t start = Now();
  uint64_t now = start;
  while (now - start < delay) now = Now();
  *time = now;
}

__global__ void PauseKernel(uint64_t duration, uint64_t* pause) {
  const uint64_t start = Now();
  uint64_t longest = 0;
  for (uint64_t last = start; last - start < duration;) {
    const uint64_t now = Now();
    longest = max(longest, now - last);
    last = now;
  }
  *pause = longest;
}

template <typename T>
__global__ void NoiseKernel(int64_t count, int seed, float scale, T* out) {
  for (int64_t i = FirstColumn<1>(); i < count; i += gridDim.x * blockDim.x) {
    out[i] = static_cast<T>(scale * Noise(i, seed));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) DigestKernel(int64_t count, const T* data, float* sums) {
  const int64_t chunk = (count + gridDim.x - 1) / gridDim.x, first = blockIdx.x * chunk;
  Sums<float, 1> sum[1] = {};
#pragma unroll 4
  for (int64_t i = first + threadIdx.y; i < min(first + chunk, count); i += kThreads) {
    sum[0].fields[0] += static_cast<float>(data[i]) * Noise(i, kDigestSeed);
  }
  MergeRows<kThreads>(sum);
  if (threadIdx.y == 0) sums[blockIdx.x] = sum[0].fields[0] * rsqrtf(chunk);
}

}  // namespace

cudaError_t ReadClock(cudaStream_t stream, uint64_t delay, uint64_t* time) {
  ClockKernel<<<1, 1, 0, stream>>>(delay, time);
  return cudaGetLastError();
}

cudaError_t FindLongestPause(cudaStream_t stream, uint64_t duration, uint64_t* pause) {
  PauseKernel<<<1, 1, 0, stream>>>(duration, pause);
  return cudaGetLastError();
}

cudaError_t FillWithNoise(cudaStream_t stream, DType type, int64_t count, int seed, float scale, void* out) {
  const int blocks = std::min<int64_t>(count / kThreads + 1, kMostNoiseBlocks);
  return ForType(type, [&](auto element) {
    NoiseKernel<<<blocks, kThreads, 0, stream>>>(count, seed, scale, static_cast<decltype(element)*>(out));
    return cudaGetLastError();
  });
}

cudaError_t Digest(cudaStream_t stream, DType type, int64_t count, const void* data, int length,
                   float* sums) {
  return ForType(type, [&](auto element) {
    using T = decltype(element);
    DigestKernel<<<length, dim3(1, kThreads), 0, stream>>>(count, static_cast<const T*>(data), sums);
    return cudaGetLastError();
  });
}

}  // namespace jcc
