// The tuning constants of the fused kernels.
#pragma once

#include <cstdint>

namespace torch_ext::fc_softmax::fused {

// The held vectors have to fit the registers beside a tile, or beside a tile and the sums.
constexpr int64_t kMaxFeatures = 512;
constexpr int64_t kMaxSumFeatures = 128;

// The kernels mask a logit by a finite addend, -65504 in float16, which a tiny scale would undo.
constexpr double kLeastScale = 1. / 16;

// To choose the splits: starting a work item costs as much as this many tiles, and more waves of
// thread blocks than this even out nothing more.
constexpr int64_t kStartUpTiles = 3;
constexpr int64_t kMaxWaves = 8;

// The online softmax rescales only once a row's maximum has grown by this, in powers of two.
constexpr float kRescaleThreshold = 4;

// The reference of the kept exponentials is first guessed as this times cosine_scale. A row's best
// rival rarely has a cosine far from a quarter, or a plain logit far from zero.
constexpr double kGuessedCosine = 0.25;

constexpr int kSmallBlock = 128;  // threads of the kernels that do little per row

}  // namespace torch_ext::fc_softmax::fused
