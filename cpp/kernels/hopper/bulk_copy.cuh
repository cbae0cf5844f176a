// Copies of whole tiles between global and shared memory, which the hardware pads, clips and swizzles.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "kernels/hopper/hopper.h"

namespace jcc {

// Where a byte of a tile lies, for rows of 32, 64 or 128 bytes. It is its own inverse.
__device__ inline uint32_t Swizzled(uint32_t offset, int row_bytes) {
  return offset ^ (offset >> 7 & (row_bytes / 16 - 1)) << 4;
}

__device__ inline uint32_t SharedAddress(const void* data) { return __cvta_generic_to_shared(data); }

// The launch must ask for kSwizzlePeriod bytes more than it uses.
__device__ inline uint8_t* AlignedSharedMemory() {
  extern __shared__ uint8_t memory[];
  return memory + -SharedAddress(memory) % kSwizzlePeriod;
}

// Describes the tiles of a dense array of a half type. Sizes start with the innermost. Along a dimension with
// a stride, a tile takes only every stride-th element.
template <int kRank>
cudaError_t MapTiles(CUtensorMap& map, const void* data, const int (&array)[kRank], const int (&tile)[kRank],
                     const int (&tile_strides)[kRank]) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorNotSupported;
  cuuint64_t sizes[kRank], strides[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = array[i];
    strides[i] = sizes[i] * (i ? strides[i - 1] : 2);
    box[i] = tile[i] * tile_strides[i];
    steps[i] = tile_strides[i];
  }
  const CUtensorMapSwizzle swizzle = tile[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : tile[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                     : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), sizes,
                                 strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Where a tile starts in an image.
struct Corner {
  int sample, plane, row, column, channel;
};

// True in one thread of the warp, all of which must call it.
__device__ inline bool IsElected() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// Lets bulk copies and tensor cores see what this thread wrote to shared memory.
__device__ inline void PublishShared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Tells when a buffer is ready: once so many warps have arrived, and with them the bytes that they expect.
class Arrival {
 public:
  __device__ void Initialise(int warps = 1) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(Address()), "r"(warps));
  }

  // The whole warp must call it.
  __device__ void Arrive() {
    __syncwarp();
    if (threadIdx.x % 32) return;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Address()) : "memory");
  }

  __device__ void Expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address()), "r"(bytes)
                 : "memory");
  }

  __device__ void Fetch(void* tile, const CUtensorMap& map, int column, int row) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
        "[%2];" ::"r"(SharedAddress(tile)),
        "l"(&map), "r"(Address()), "r"(column), "r"(row)
        : "memory");
  }

  __device__ void Fetch(void* tile, const CUtensorMap& map, const Corner& corner) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
        "[%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(SharedAddress(tile)),
        "l"(&map), "r"(Address()), "r"(corner.channel), "r"(corner.column), "r"(corner.row),
        "r"(corner.plane), "r"(corner.sample)
        : "memory");
  }

  // `use` counts how often the buffer was ready before. With -1 it returns at once.
  __device__ void Wait(int use) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
        "@!done bra AGAIN; }" ::"r"(Address()),
        "r"(use & 1)
        : "memory");
  }

 private:
  __device__ uint32_t Address() const { return SharedAddress(&state_); }

  uint64_t state_;
};

__device__ inline void StoreTile(const void* tile, const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(
                   SharedAddress(tile)),
               "l"(&map), "r"(column), "r"(row)
               : "memory");
}

// A block must not end while its stores still read its shared memory.
__device__ inline void FinishStores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <typename Params>
cudaError_t LaunchWithShared(void (*kernel)(Params), dim3 grid, int threads, int used_bytes, int most_bytes,
                             cudaStream_t stream, const Params& params) {
  // The limit is the kernel's, not this launch's, since other threads and captured graphs share it.
  if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                     most_bytes + kSwizzlePeriod)) {
    return error;
  }
  kernel<<<grid, threads, used_bytes + kSwizzlePeriod, stream>>>(params);
  return cudaGetLastError();
}

}  // namespace jcc
