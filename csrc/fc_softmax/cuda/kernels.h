// The fused passes between cuBLAS's GEMMs in a GPU's sweep.
//
// A slab is a range of classes. Its scores are the [rows, classes] dot products in the GEMMs'
// dtype, with rows padded to 16 bytes. Backward puts their gradients into a matrix of the same
// form.
//
// Untyped arrays hold the accumulator's type, and are null when absent. Per-class arrays begin at
// the slab's first class, and are padded to a multiple of kSlabStep.
#pragma once

#include "fc_softmax/cuda/tuning.h"
#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

namespace torch_ext::fc_softmax {

constexpr int64_t kSlabStep = 128;

struct Slab {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
};

// Finds the slab's inverse norms, or copies its vectors for the GEMMs, or both.
struct PrepareClasses {
  Slab slab;
  Matrix weight;
  int64_t features;
  void* inverse_norms;
  Matrix copy;
  bool normalizes;  // the copy
};

// logit = softcap(scale * class_scale * scores + bias)
struct SlabLogits {
  Slab slab;
  Matrix scores;
  int64_t rows;
  const int64_t* columns;
  double scale;
  const void* class_scale;
  const void* bias;
  const void* class_weight;
  const void* correction;
  bool has_masks;  // scores of -inf, which stand for the listed classes
  Formula formula;
};

// Merges the slab's logits into the rows' RowStats. For topk, it stores them over the scores.
struct SlabStats : SlabLogits {
  void* stats;
  bool store_logits;
};

// A row's stored exponentials are factor * scale * class_scale * exp(logit - reference).
struct RowScale {
  float reference;
  float factor;
};

// As SlabStats, for bfloat16 and a plain softmax. It stores the exponentials over the scores, with
// zero for the target's, and chooses their RowScales.
struct SlabExponentials : SlabLogits {
  RowStats<float>* stats;
  RowScale* row_scales;
};

// Adds to each row's count how many of its logits are above its threshold, the target's aside. The
// scores have the accumulator's dtype.
struct SlabCount : SlabLogits {
  const void* thresholds;
  int64_t* counts;
};

// Writes the gradient by the scores. `out` may be the scores themselves.
struct SlabGrad : SlabLogits {
  const void* row_grads;
  Matrix out;
};

// Turns `raw`, the gradient by the vectors that the GEMMs read, into the weight's: it undoes their
// normalisation, and multiplies by `factor`. `raw` may be `out`.
struct FinishClasses {
  Slab slab;
  Matrix raw;
  Matrix vectors;
  int64_t features;
  const void* inverse_norms;
  bool normalized;     // whether `vectors` are
  const void* factor;  // a scalar
  Matrix out;
  bool accumulates;  // into `out`, which then has the accumulator's dtype
};

}  // namespace torch_ext::fc_softmax

namespace torch_ext {
TE_DECLARE_CUDA_KERNEL(fc_softmax::PrepareClasses);
TE_DECLARE_CUDA_KERNEL(fc_softmax::SlabStats);
TE_DECLARE_CUDA_KERNEL(fc_softmax::SlabExponentials);
TE_DECLARE_CUDA_KERNEL(fc_softmax::SlabCount);
TE_DECLARE_CUDA_KERNEL(fc_softmax::SlabGrad);
TE_DECLARE_CUDA_KERNEL(fc_softmax::FinishClasses);
}  // namespace torch_ext
