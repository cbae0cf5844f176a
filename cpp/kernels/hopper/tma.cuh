// TMA's copies of whole tiles between global and shared memory, which the hardware pads, clips and swizzles.
#pragma once

#include "kernels/common/arrival.cuh"

namespace jcc {

// True in one thread of the warp, all of which must call it.
__device__ inline bool IsElected() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// Lets TMA and tensor cores see what this thread wrote to shared memory.
__device__ inline void PublishShared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Counts as an arrival, which is complete once copies of so many bytes are.
__device__ inline void Expect(Arrival& arrival, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrival.Address()), "r"(bytes)
               : "memory");
}

__device__ inline void FetchTile(Arrival& arrival, void* tile, const TensorMap& map, int column, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
      "[%2];" ::"r"(SharedAddress(tile)),
      "l"(&map), "r"(arrival.Address()), "r"(column), "r"(row)
      : "memory");
}

__device__ inline void FetchTile(Arrival& arrival, void* tile, const TensorMap& map, const Corner& corner) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(SharedAddress(tile)),
      "l"(&map), "r"(arrival.Address()), "r"(corner.channel), "r"(corner.column), "r"(corner.row),
      "r"(corner.plane), "r"(corner.sample)
      : "memory");
}

__device__ inline void StoreTile(const void* tile, const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(
                   SharedAddress(tile)),
               "l"(&map), "r"(column), "r"(row)
               : "memory");
}

// A block must not end while its stores still read its shared memory.
__device__ inline void FinishStores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace jcc
