// A sweep's steps for 16-bit GEMMs and up to 512 features, where passes over the scores would cost
// as much as the GEMMs. These kernels take the exponentials in the GEMM's epilogue.
#pragma once

#include "fc_softmax/cuda/kept.h"

namespace torch_ext::fc_softmax::fused {

// Whether they serve the call on Hopper, and whether they do on the weight's card.
bool suits(const at::Tensor& weight, const Options& options);
bool supports(const at::Tensor& weight, const Options& options);

// These two merge the logits of the kept classes, and of the rest, into `stats`. The first may go
// over its classes twice, and so needs all their vectors at hand.
void keep(Slabs& slabs, const Kept& kept, const at::Tensor& stats);
void measure(Slabs& slabs, const Kept& kept, const at::Tensor& stats);

// Recomputes the slab's scores, and returns their gradients.
at::Tensor grad_scores(const Slabs& slabs, Slab slab, const at::Tensor& vectors,
                       const at::Tensor& row_grads);

// Whether backward needs no scores in memory: the input's gradient is in the kept sums, and
// write_class_grads() can make the others.
bool needs_no_scores(const SweepInputs& inputs, const Kept& kept, const SweepGrads& grads);
void write_class_grads(Slabs& slabs, const at::Tensor& row_grads, const SweepGrads& grads);

}  // namespace torch_ext::fc_softmax::fused
