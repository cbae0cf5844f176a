#include "kernels/clock.h"

namespace jcc {
namespace {

__device__ uint64_t Now() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void ClockKernel(uint64_t delay, uint64_t* time) {
  const uint64_t start = Now();
  uint64_t now = start;
  while (now - start < delay) now = Now();
  *time = now;
}

}  // namespace

cudaError_t ReadClock(cudaStream_t stream, uint64_t delay, uint64_t* time) {
  ClockKernel<<<1, 1, 0, stream>>>(delay, time);
  return cudaGetLastError();
}

}  // namespace jcc
