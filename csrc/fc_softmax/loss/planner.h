// Chooses the schedule that takes the fewest matrix products, and among those the least memory.
//
//   keep    Forward keeps the logits that fit the workspace, and backward recomputes the others.
//   blocks  Forward takes `block_rows` rows at a time, and finishes their gradients from the
//           block's logits. Backward only scales. One factor has to serve all of a trained layer's
//           gradient, so that needs "mean" or "sum".
//   sums    The same for a frozen layer, whose classes can be taken a range at a time (frozen.h).
#pragma once

#include "fc_softmax/call.h"

namespace torch_ext::fc_softmax {

constexpr int64_t kBlockRowStep = 16;  // blocks are whole registers of rows

// Sets block_rows, which is zero for "keep", and sums_classes. All ranks come to the same plan.
void plan_schedule(const Group& group, const at::Tensor& weight, Call& call);

// How many classes "sums" takes at a time, with a block of this many rows.
int64_t classes_per_range(const Group& group, int64_t rows, const at::Tensor& weight,
                          const Options& options);

}  // namespace torch_ext::fc_softmax
