// How a head's ranks pass rows around.
#pragma once

#include <ATen/core/Tensor.h>

#include "fc_softmax/ranks/agreement.h"

namespace torch_ext::fc_softmax {

using MaybeTensor = std::optional<at::Tensor>;

// Pads a list of classes. Every other number that is no class is a mistake.
constexpr int64_t kNoClass = -(int64_t{1} << 62);

inline at::Tensor narrow_if_defined(const at::Tensor& tensor, int64_t first, int64_t count) {
  return tensor.defined() && count != tensor.size(0) ? tensor.narrow(0, first, count) : tensor;
}

// All but `input` may be undefined.
struct Batch {
  at::Tensor input;         // [rows, features]
  at::Tensor targets;       // [rows], int64, contiguous
  at::Tensor margins;       // [rows] Margins, contiguous
  at::Tensor lists;         // [rows, any number], int64
  bool has_targets = true;  // or else `targets` only tells the rows that are ignored

  Batch narrow(int64_t first, int64_t count) const {
    const auto part = [&](const at::Tensor& all) { return narrow_if_defined(all, first, count); };
    return {part(input), part(targets), part(margins), part(lists), has_targets};
  }
};

// Whether each rank brings rows of its own.
inline bool gathers_rows(const Group& group, const Options& options) {
  return group.size() > 1 && !options.replicated_input;
}

// The rows that every rank sweeps: all ranks' rows, each rank's padded with ignored ones to
// `declaration.rows`, or under replicated_input this rank's own.
Batch share_rows(const Group& group, const Declaration& declaration, const Batch& own);

// This rank's `count` rows, from a result for the rows that share_rows() gave.
at::Tensor own_rows(const Group& group, const Options& options, const at::Tensor& all,
                    int64_t count);

// `tensor` with `filler` appended along dimension 0, up to `rows`.
at::Tensor pad_rows(const at::Tensor& tensor, int64_t rows, const c10::Scalar& filler);

// If any rank's `zero_or_nan` is NaN, puts a NaN into all of `grads` on every rank, so that all
// GradScalers skip the same step.
void share_overflow(const Group& group, const at::Tensor& zero_or_nan, at::TensorList grads);

}  // namespace torch_ext::fc_softmax
