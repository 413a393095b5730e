// The CPU's sweep over classes (see sweep.h), on raw pointers.
#pragma once

#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

namespace torch_ext::fc_softmax {

// Logits are made a block at a time: a tile of classes by kBlockRows rows.
constexpr int64_t kBlockRows = 64;
constexpr int64_t kTileClasses = 192;
// A kept block ends with the maxima that its exponentials are relative to.
constexpr int64_t kKeptBlockSize = (kTileClasses + 1) * kBlockRows;

// Untyped arrays hold the accumulator's type, and are null when absent.
struct TileSweep {
  Matrix operand;
  const int64_t* columns;
  int64_t rows;
  Matrix weight;
  const void* bias;
  const void* class_weight;
  int64_t classes;
  int64_t features;
  Formula formula;
  bool bfloat16_products;
  void* kept;
  int64_t kept_size;  // in elements
};

struct TileForward : TileSweep {
  void* stats;
  // For topk: each row's largest logits and their columns, in no order.
  int64_t best_count;
  void* best_logits;
  int64_t* best_columns;
};

struct TileBackward : TileSweep {
  const void* row_grads;
  Matrix grad_operand;
  Matrix grad_weight;
  void* grad_bias;
};

}  // namespace torch_ext::fc_softmax

namespace torch_ext {
TE_DECLARE_CPU_KERNEL(fc_softmax::TileForward);
TE_DECLARE_CPU_KERNEL(fc_softmax::TileBackward);
}  // namespace torch_ext
