// The steps of a GPU's sweep that concern the rows' targets and lists, around those on the slabs.
#pragma once

#include "fc_softmax/cuda/slabs.h"

namespace torch_ext::fc_softmax {

// Fills in the columns and gemm_input, and starts `stats`.
void prepare_rows(const SweepInputs& inputs, const TargetColumns& targets, const at::Tensor& stats);

// These two do nothing if there are no lists. The first fills in listed_values.
void measure_listed(const SweepInputs& inputs);
void mask_listed(const SweepInputs& inputs, Slab slab, const at::Tensor& scores);

// These two add the terms of targets and lists to the slabs' gradients. The first completes those
// of the input and the margins in `grads`, and returns the PairTerms for the second.
at::Tensor add_pairs_to_rows(const SweepInputs& inputs, const at::Tensor& row_grads,
                             const SweepGrads& swept, const LayerGrads& grads);
void add_pairs_to_classes(const SweepInputs& inputs, const at::Tensor& terms,
                          const SweepGrads& swept);

}  // namespace torch_ext::fc_softmax
