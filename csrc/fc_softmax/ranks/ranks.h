// How a head's ranks pass rows around.
#pragma once

#include <ATen/core/Tensor.h>

#include "fc_softmax/ranks/agreement.h"

namespace torch_ext::fc_softmax {

struct Batch {
  at::Tensor input;    // [rows, features]
  at::Tensor targets;  // [rows], int64, contiguous
};

// Whether each rank brings rows of its own.
inline bool gathers_rows(const Group& group, const Options& options) {
  return group.size() > 1 && !options.replicated_input;
}

// The rows that every rank sweeps: all ranks' rows, each rank's padded with ignored ones to
// `declaration.rows`, or under replicated_input this rank's own.
Batch share_rows(const Group& group, const Declaration& declaration, const Batch& own);

// `tensor` with `filler` appended along dimension 0, up to `rows`.
at::Tensor pad_rows(const at::Tensor& tensor, int64_t rows, const c10::Scalar& filler);

// If a gradient is not finite on any rank, puts a NaN into all of them on every rank, so that all
// GradScalers skip the same step. `checked` holds the values to look at.
void share_overflow(const Group& group, at::TensorList checked, at::TensorList grads,
                    const at::TensorOptions& options);

}  // namespace torch_ext::fc_softmax
