// The calls that a timed search puts around a candidate.
#include "handlers/call.h"
#include "kernels/trial/trial.h"

namespace jcc {
namespace {

// Operands named after0, after1 and so on only make the kernel wait for them.
void TakeDependencies(Call& call) {
  for (int i = 0; call.Has("after" + std::to_string(i)); ++i) {
    const Array& array = call.Find("after" + std::to_string(i));
    call.Take(array.name, array.type, array.shape);
  }
}

// Both write 64 bits, as two words, since JAX may have no 64-bit types.
template <cudaError_t (*kLaunch)(cudaStream_t, uint64_t, uint64_t*)>
Launcher Timer(Call& call) {
  TakeDependencies(call);
  uint64_t* time = call.Take<uint64_t>("time", DType::kU32, {2});
  const uint64_t nanoseconds = call.Number("nanoseconds");
  return [=](cudaStream_t stream) { return kLaunch(stream, nanoseconds, time); };
}

Launcher Noise(Call& call) {
  const Array noise = call.Leading("noise", 0);
  call.Take(noise.name, noise.type, noise.shape);
  const int seed = call.Number("seed");
  const float scale = call.Number("scale");
  return [=](cudaStream_t stream) {
    return FillWithNoise(stream, noise.type, Product(noise.shape), seed, scale, noise.data);
  };
}

Launcher Summarise(Call& call) {
  TakeDependencies(call);
  const Array data = call.Leading("data", 0);
  call.Take(data.name, data.type, data.shape);
  const int length = Product(call.Leading("sums", 1).shape);
  float* sums = call.Take<float>("sums", DType::kF32, {length});
  return [=](cudaStream_t stream) {
    return Digest(stream, data.type, Product(data.shape), data.data, length, sums);
  };
}

}  // namespace

std::vector<Kernel> TrialKernels() {
  return {{"clock", "", Timer<ReadClock>},
          {"longest_pause", "", Timer<FindLongestPause>},
          {"noise", "", Noise},
          {"digest", "", Summarise}};
}

}  // namespace jcc
