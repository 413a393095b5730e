// What a GPU does for each row before and after the slabs, which leave its target out.
#pragma once

#include "fc_softmax/cuda/slabs.h"

namespace torch_ext::fc_softmax {

// Sweep::prepare, which also makes the operand.
void prepare_operand(SweepInputs& inputs, const TargetColumns& targets, const at::Tensor& stats);

// Room for the slabs' part of `grads`.
SweepGrads allocate_sweep_grads(const SweepInputs& inputs, const LayerGrads& grads);

// Completes `grads` from the slabs' part.
void add_targets(const SweepInputs& inputs, const at::Tensor& row_grads, const SweepGrads& swept,
                 const LayerGrads& grads);

}  // namespace torch_ext::fc_softmax
