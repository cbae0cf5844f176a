#pragma once

#include "kernels/launch.h"

namespace jcc {

// Keeps the stream busy for `delay` ns, then writes the GPU's time in ns. The delay lets the host queue
// the work to be timed, so that launch overhead is not measured.
cudaError_t ReadClock(cudaStream_t stream, uint64_t delay, uint64_t* time);

}  // namespace jcc
