// The tuning constants of minimum and maximum on the CPU. They also choose the order of a sum, so
// none of them may depend on the number of threads.
#pragma once

#include <cstdint>

namespace torch_ext::minmax {

// A tile's buffers should stay in the L1 cache. Only a transposed input's tile fills a buffer.
constexpr int64_t kTileBytes = 16 << 10;
constexpr int64_t kBufferBytes = 32 << 10;
// A tile's least extent along a transposed input's dense dimension, to use whole cache lines.
constexpr int64_t kTransposedExtent = 64;

// A shorter line costs more in its set-up than in its elements, so it is joined to the next,
// through buffers if need be. Without AVX-512's masks, a line's end costs more still in backward.
constexpr int64_t kShortLineBytes = 64;
constexpr int64_t kShortUnmaskedLineBytes = 512;
// Up to here, a line is also joined to the next if each new buffer is used this many times.
constexpr int64_t kLongLineBytes = 1024;
constexpr int64_t kUsesPerBuffer = 8;

// After so many terms, a float sum moves to a double, before rounding errors add up.
constexpr int64_t kTermsPerFloatSum = 64;
// The terms that each running sum should get within one tile, to repay that move.
constexpr int64_t kTermsPerTile = 16;
// A block's totals of one gradient are on the stack, and should stay in the L2 cache.
constexpr int64_t kTotalsPerBlock = 16 << 10;

}  // namespace torch_ext::minmax
