// The sweep on Hopper for 16-bit products and up to 512 features, where passes over the logits
// would cost as much as the products. Its kernels take the exponentials in the accumulators.
#pragma once

#include "fc_softmax/cuda/slabs.h"

namespace torch_ext::fc_softmax::hopper {

bool takes(const at::Tensor& weight, const Options& options);

// What forward would like to keep.
c10::SymInt payload(const c10::SymInt& rows, const at::Tensor& weight, const Options& options,
                    const KeptSizes& sizes);

void forward(Slabs& slabs, const at::Tensor& stats);
void backward(Slabs& slabs, const at::Tensor& row_grads, const SweepGrads& grads);

}  // namespace torch_ext::fc_softmax::hopper
