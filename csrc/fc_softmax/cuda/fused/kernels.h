// The fused kernels. A thread block *holds* a block of 128 vectors in registers, rows or classes,
// and *streams* blocks of 128 of the other kind past them. Each pair of blocks gives a 128 x 128
// tile of logits, in registers.
//
// Below, z is a logit and s its class's scale. The target's exponential always counts as zero.
#pragma once

#include "fc_softmax/cuda/fused/tuning.h"
#include "fc_softmax/cuda/kernels.h"

namespace torch_ext::fc_softmax::fused {

constexpr int64_t kTile = kSlabStep;
constexpr int64_t kAuxBytes = 20;  // per streamed vector; see write_aux()

struct IsAvailable {
  bool* result;
};

struct Operands {
  SlabLogits logits;
  Matrix rows;     // dense
  Matrix vectors;  // dense, with the same stride
  char* aux;       // scratch: kAuxBytes per streamed vector, for whole blocks
};

// Holds rows and streams classes, which are cut into `splits` ranges to fill the GPU.
struct StreamClasses : Operands {
  int splits;
  // Each may be null.
  float* partial_stats;       // [splits, rows, 2]: max and exp_sum
  float* partial_input_grad;  // [splits, rows, features]: sum of s * exp(z - max) * vector
  // If logits.scores is set, it gets the exponentials, for the blocks of rows with a nonzero flag.
  const RowScale* row_scales;
  const int* block_flags;  // null for all
};

// Merges the splits into the rows' RowStats. With partial_input_grad, it also fills `sums`, of
// [rows, features]: the input's gradient without the target's term, up to a factor for each row.
// That is relative to the rows' maxima, which it copies to `row_scales`.
struct MergeSplits {
  int64_t rows;
  int64_t features;
  int splits;
  const float* partial_stats;
  const float* partial_input_grad;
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
// former two features at a time, in float32 or in the GEMMs' dtype.
struct StreamRows : Operands {
  const RowGrad<float>* row_grads;
  FinishClasses finish;
  float* grad_bias;
};

}  // namespace torch_ext::fc_softmax::fused

namespace torch_ext {
TE_DECLARE_CUDA_KERNEL(fc_softmax::fused::IsAvailable);
TE_DECLARE_CUDA_KERNEL(fc_softmax::fused::StreamClasses);
TE_DECLARE_CUDA_KERNEL(fc_softmax::fused::MergeSplits);
TE_DECLARE_CUDA_KERNEL(fc_softmax::fused::CheckReferences);
TE_DECLARE_CUDA_KERNEL(fc_softmax::fused::StreamRows);
}  // namespace torch_ext
