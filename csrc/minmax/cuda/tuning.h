// The tuning constants of minimum and maximum on CUDA.
#pragma once

#include <cstdint>

namespace torch_ext::minmax {

constexpr int kThreads = 256;
constexpr int kSumThreads = 512;

// A thread's running sums are floats, whose rounding errors would add up over more terms.
constexpr int64_t kMaxTermsPerThread = 256;

// As many as leave each thread enough registers.
template <bool kBackward>
constexpr int kBlocksPerMultiprocessor = kBackward ? 3 : 4;

// Packs that a thread loads before it uses any, to hide the memory's latency.
template <bool kBackward>
constexpr int kUnroll = kBackward ? 2 : 4;

}  // namespace torch_ext::minmax
