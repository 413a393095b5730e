// The sweep on Hopper for 16-bit GEMMs and up to 512 features, where passes over the scores would
// cost as much as the GEMMs. Its kernels take the exponentials in the GEMM's epilogue.
#pragma once

#include "fc_softmax/cuda/slabs.h"

namespace torch_ext::fc_softmax::sm90 {

bool supports(const at::Tensor& weight, const Options& options);

// Whether forward has a use for room that grows with rows x classes.
bool keeps_exponentials(const at::Tensor& weight, const Options& options);

// What forward would like to keep, after the norms and the copy of `sizes`.
c10::SymInt kept_bytes(const c10::SymInt& rows, const at::Tensor& weight, const Options& options,
                       const KeptSizes& sizes);

void forward(Slabs& slabs, const at::Tensor& stats);
void backward(Slabs& slabs, const at::Tensor& row_grads, const SweepGrads& grads);

}  // namespace torch_ext::fc_softmax::sm90
