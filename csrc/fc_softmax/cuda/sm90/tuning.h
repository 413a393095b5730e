// The tuning constants of Hopper's kernels.
#pragma once

#include <cstdint>

namespace torch_ext::fc_softmax::sm90 {

// The held vectors have to fit the registers beside one accumulator, or if fused, beside two.
constexpr int64_t kMaxFeatures = 512;
constexpr int64_t kMaxFusedFeatures = 128;

// The kernels mask a logit by a finite addend, -65504 in float16, which a tiny scale would undo.
constexpr double kLeastScale = 1. / 16;

// Registers per thread. One producer and two consumer warpgroups share the SM's 64K.
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;

// Stages of 16 KiB in shared memory. At 512 features one tile alone takes eight.
constexpr int kSumStages = 8;
constexpr int kStoreStages = 10;

// To choose the splits: starting a work item costs as much as this many tiles, and more waves of
// thread blocks than this even out nothing more.
constexpr int64_t kStartUpTiles = 3;
constexpr int64_t kMaxWaves = 8;

// The online softmax rescales only once a row's maximum has grown by this, in powers of two.
constexpr float kRescaleThreshold = 4;

// The reference of the kept exponentials is first guessed as this times cosine_scale. A row's best
// rival rarely has a cosine far from a quarter, or a plain logit far from zero.
constexpr double kGuessedCosine = 0.25;
// The guess may be this far from the row's maximum. bfloat16 spans e^-87 to e^88, which leaves room
// for the terms that matter below the maximum, and for the factors that are applied later.
constexpr float kMaxReferenceError = 32;

constexpr int kSmallBlock = 128;  // threads of the kernels that do little per row

}  // namespace torch_ext::fc_softmax::sm90
