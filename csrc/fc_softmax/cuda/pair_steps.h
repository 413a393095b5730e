// The steps of a GPU's sweep that concern the rows' targets and lists, around those on the slabs.
#pragma once

#include "fc_softmax/cuda/slabs.h"

namespace torch_ext::fc_softmax {

// Fills in the columns and gemm_input, and starts `stats`.
void prepare_rows(const SweepInputs& inputs, const TargetColumns& targets, const at::Tensor& stats);

// These two do nothing if there are no lists. The first fills in listed_values.
void measure_listed(const SweepInputs& inputs);
void mask_listed(const SweepInputs& inputs, Slab slab, const at::Tensor& scores);

// Adds the terms of targets and lists to the slabs' gradients. Those of weight and bias stay in
// `swept`; those of the input and the margins go to `grads`.
void add_pairs(const SweepInputs& inputs, const at::Tensor& row_grads, const SweepGrads& swept,
               const LayerGrads& grads);

}  // namespace torch_ext::fc_softmax
