// What a GPU's forward leaves of the logits for backward.
#pragma once

#include "fc_softmax/cuda/slabs.h"

namespace torch_ext::fc_softmax {

enum class KeptForm : uint8_t {
  Nothing,
  // The dot products. Backward makes their gradients in a pass of its own.
  Scores,
  // exp(logit - reference), with one reference per row. That is the scores' gradient up to a factor
  // per row, so cuBLAS reads it as it is. It needs the range of bfloat16.
  Exponentials,
  // Each row's sum of the class vectors by those exponentials: its gradient, up to that factor.
  Sums,
};

// Whether the gradient by every logit is its exponential times a factor for its row.
bool is_plain_softmax(const Options& options);

// `is_fused`: whether the fused kernels make the logits.
KeptForm kept_form(const at::Tensor& weight, const Options& options, bool is_fused);

// All of SweepInputs::kept.
c10::SymInt kept_bytes_of(const c10::SymInt& rows, const c10::SymInt& classes,
                          const at::Tensor& weight, const Options& options, bool is_fused);

// The tensors for which there is no room, or no use, are undefined.
struct Kept {
  Kept(Slabs& slabs, bool is_fused);

  bool has_exponentials() const { return form == KeptForm::Exponentials && classes.count > 0; }
  at::Tensor logits_of(Slab slab) const { return logits.narrow(1, slab.first, slab.count); }
  // [rows, 1]: turns exponentials or sums into gradients.
  at::Tensor row_factors(const at::Tensor& row_grads) const;

  KeptForm form;
  at::Tensor row_scales;  // [rows] RowScale
  at::Tensor sums;        // [rows, padded features]
  at::Tensor logits;      // [rows, classes.count]: scores or exponentials
  Slab classes{0, 0};
  Slab rest;  // the classes that backward recomputes
};

}  // namespace torch_ext::fc_softmax
