// The tuning constants of the sweep for any GPU. They decide speed and memory, not the formulas.
#pragma once

#include <cstdint>

namespace torch_ext::fc_softmax {

// Memory that is not kept gets this part of the workspace, but no more than GEMMs need in order to
// run at full speed.
constexpr int64_t kScratchDivisor = 4;
constexpr int64_t kMaxScratchBytes = int64_t{2} << 30;

// Under the default workspace, smaller allocations than this are not tried out in advance.
constexpr int64_t kLeastProbeBytes = int64_t{16} << 20;

// Blocks of rows; see BlockSizes. These are estimates, on the generous side: no GPU has timed them.
// Each block reads and writes the weight's float32 gradient. With the fewest rows that takes as
// long as two products on an H100, whose 16-bit products are at least twice as fast as its others.
constexpr int64_t kFreeLogitBytes = int64_t{3} << 29;
constexpr int64_t kBlockRows = 4096;
constexpr int64_t kLeastBlockRows16Bit = 512;
constexpr int64_t kLeastBlockRows = 128;

// The reference of a row's kept exponentials may be this far from its maximum. bfloat16 spans e^-87
// to e^88, which leaves room for the terms that matter below the maximum, and for the factors that
// are applied later.
constexpr float kMaxReferenceError = 32;

// In scores.cu a thread takes several rows, so that it reads the classes' factors once for all.
constexpr int kStatsThreads = 512;
constexpr int kStatsRows = 2;
constexpr int kCountThreads = 256;
constexpr int kGradThreads = 256;
constexpr int kGradRows = 4;
constexpr int kGradBlocksPerSm = 128;  // enough to fill the GPU; further rows are looped over

// In classes.cu a lane keeps this many loads in registers. Longer vectors are read twice.
constexpr int kHeldSteps = 2;
constexpr int kClassThreads = 256;

// In rows.cu a lane starts this many loads before it uses any, so that they overlap.
constexpr int kLoadsInFlight = 4;
constexpr int kRowThreads = 128;

// topk first compares the maxima of groups of logits, if that rules out most of the groups.
constexpr int64_t kTopkGroup = 128;
constexpr int64_t kTopkGroupsPerResult = 8;

}  // namespace torch_ext::fc_softmax
