// Hopper's kernels. Each holds 128 vectors in registers and streams tiles of 128 others past them.
// Below, z is a logit, s its class's scale, and the target's entry is always zero.
#pragma once

#include "fc_softmax/cuda/kernels.h"

namespace torch_ext::fc_softmax::hopper {

constexpr int64_t kTile = kSlabStep;
constexpr int64_t kMaxFeatures = 512;
constexpr int64_t kMaxFusedFeatures = 128;  // with room in the registers for a second product

constexpr int64_t kSideBytes = 20;

struct IsAvailable {
  bool* result;
};

struct Operands {
  TileLogits logits;
  Matrix rows;     // dense
  Matrix vectors;  // dense, with the same stride
  char* sides;     // scratch: kSideBytes per streamed vector, for whole tiles
};

// What a stored row is relative to: factor * s * exp(z - reference).
struct RowScale {
  float reference;
  float factor;
};

// Holds rows and streams classes, which are cut into `splits` ranges to fill the GPU.
struct SweepClasses : Operands {
  int splits;
  // Each may be null.
  float* partial_stats;  // [splits, rows, 2]: max and exp_sum
  float* partial_sums;   // [splits, rows, features]: sum of s * exp(z - max) * vector
  // If logits.tile is set, it is filled in, but only for blocks of 128 rows with a nonzero flag.
  const RowScale* row_scales;
  const int* block_flags;  // null for all
};

// Merges the splits into the rows' RowStats. With partial sums, it also keeps `sums` relative to
// the rows' maxima, which it copies to `row_scales`.
struct MergeSplits {
  int64_t rows;
  int64_t features;
  int splits;
  const float* partial_stats;
  const float* partial_sums;
  RowStats<float>* stats;
  float* sums;
  RowScale* row_scales;
};

// Moves a reference that is too far from its row's maximum, and flags the row's block.
struct CheckReferences {
  int64_t rows;
  const RowStats<float>* stats;
  RowScale* row_scales;
  int* block_flags;
};

// Holds classes and streams rows, for the gradients of weight and bias in one go. It writes the
// former in pairs, of float32 or of the products' dtype.
struct SweepRows : Operands {
  const RowGrad<float>* row_grads;
  FinishClasses finish;
  float* grad_bias;
};

}  // namespace torch_ext::fc_softmax::hopper

namespace torch_ext {
TE_DECLARE_CUDA_KERNEL(fc_softmax::hopper::IsAvailable);
TE_DECLARE_CUDA_KERNEL(fc_softmax::hopper::SweepClasses);
TE_DECLARE_CUDA_KERNEL(fc_softmax::hopper::MergeSplits);
TE_DECLARE_CUDA_KERNEL(fc_softmax::hopper::CheckReferences);
TE_DECLARE_CUDA_KERNEL(fc_softmax::hopper::SweepRows);
}  // namespace torch_ext
