// The tuning constants of the CPU's sweep. They decide speed, memory and the order of additions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_ext::fc_softmax {

// A tile is a block of rows by a block of classes. Forward's stays in the first-level cache. In
// backward the rows are the K of the classes' GEMM, so more of them save passes over its sums.
constexpr int64_t kMaxClassBlock = 192;
constexpr int64_t kForwardTileLogits = 48 * kMaxClassBlock;
constexpr int64_t kBackwardRowBlock = 192;
constexpr int64_t kBlockStep = 16;  // blocks are whole registers of any instruction set
constexpr int64_t kMinBlock = 32;   // blocks shrink to save memory, but shorter GEMMs are too slow

// A block of classes should fit the second-level cache. Each class takes its vector there, and this
// many values of backward's tile, of the kept tiles and of the rows that pass through.
constexpr int64_t kTileValuesPerClass = 4 * kBackwardRowBlock;
// Below this, the rows would pass by more often than the cache makes up for.
constexpr int64_t kMinCachedClassBlock = 96;
constexpr int64_t kCachedClassStep = 48;  // whole microkernels, along the classes and across them
// Threads take whole blocks of classes, which shrink until the shares are this even.
constexpr int64_t kClassesPerIdle = 32;
constexpr int64_t kMinBalancedBlock = 64;

// The microkernel's sums, rows x registers, leave a few of the 16 or 32 registers for operands.
constexpr int64_t kMicroRows = 6;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int64_t kMicroRegisters = 4;
#else
constexpr int64_t kMicroRegisters = 2;
#endif

// A longer chain of additions would be less exact than BLAS.
constexpr int64_t kMaxGemmK = 256;
// More targets than this in a tile lose fewer digits inside the classes' GEMM than one by one.
constexpr size_t kMaxSeparateTargets = 32;

// So few rows do not pay for packing the weight, and get a GEMV each. That sums across lanes for
// every class, which each row after the first has to make up for with this many features.
constexpr int64_t kMaxGemvRows = 4;
constexpr int64_t kGemvFeaturesPerRow = 16;
constexpr int64_t kGemvBlockBytes = 32 << 10;  // of class vectors, for the first-level cache

// With fewer features, packing for bfloat16 GEMMs costs more than they save.
constexpr int64_t kMinBfloat16Features = 16;
// With fewer features, a second GEMM is quicker than keeping exponentials in fresh memory.
constexpr int64_t kMinKeptFeatures = 48;

// For the planner. Each block of rows reads the weight twice and its gradient once, which the GEMMs
// hide from this many rows on.
constexpr int64_t kRowsPerBlock = 256;
constexpr int64_t kLeastRowsPerBlock = 96;
constexpr int64_t kFreeKeptBytes = 16 << 20;
constexpr int64_t kRowCopies = 4;  // as operands, and as the sums of their gradient

// Less than this is done before another thread has started.
constexpr int64_t kMultiplicationsPerThread = 400'000;
constexpr int64_t kMergedRowsPerThread = 512;
constexpr int64_t kMergedCandidatesPerThread = 1024;

// All threads' own arrays together may always take kMinScratchBytes. A large call gets up to twice
// that, plus kScratchBytesPerThread for each thread.
constexpr int64_t kMinScratchBytes = 16 << 20;
constexpr int64_t kScratchBytesPerThread = 2 << 20;

// topk's candidates take memory for each row, so it passes over the weight with some rows at a
// time: as many as fit these bytes, but if the workspace allows, enough to be worth reading the
// weight.
constexpr double kTopkPassBytes = 64 << 20;
constexpr double kTopkPassRows = 256;

}  // namespace torch_ext::fc_softmax
