// How a head's ranks share its classes, agree on a call, and pass rows around.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "collectives/group.h"
#include "fc_softmax/options.h"

namespace torch_ext::fc_softmax {

struct ClassRange {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

ClassRange classes_of(int64_t rank, int64_t ranks, int64_t total_classes);

// What each rank says before any rows move, so that a mistake on one is an error on all.
struct Declaration {
  const char* op;
  Options options;
  at::Tensor weight;
  at::Tensor shard;  // the head's record of its classes: first, end and total
  int64_t rows = 0;
  std::string mistake;  // what was wrong with this rank's arguments, if anything
};

struct Agreement {
  int64_t max_rows;
  // Some rank needs its input's gradient, or needs none at all while others run backward. They
  // will wait for that rank, so it must be given a gradient to compute.
  bool input_grad;
};

// Raises on every rank unless all declare the same call. With static rows on a GPU that is a
// device-side assertion on the ranks without a mistake, and the result is this rank's own.
Agreement agree(const Group& group, const Declaration& declaration);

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
