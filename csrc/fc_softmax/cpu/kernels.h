// The CPU's sweep over classes (see sweep.h), on raw pointers.
#pragma once

#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

namespace torch_ext::fc_softmax {

// Logits are made a block at a time: some rows by a tile of classes.
constexpr int64_t kTileClasses = 192;  // at most
constexpr int64_t kTileStep = 16;
// So few rows do not pay for transposing the weight.
constexpr int64_t kThinRows = 4;

// The kept bytes hold a header, the tiles' maxima, and then their exponentials.
constexpr int64_t kKeptHeaderBytes = 128;  // with the room to align the exponentials

// Untyped arrays hold the accumulator's type, and are null when absent.
struct TileSweep {
  Matrix input;
  const int64_t* columns;
  int64_t rows;
  Matrix weight;
  const void* bias;
  const void* class_weight;
  int64_t classes;
  int64_t features;
  Formula formula;
  ScalarType product_dtype;  // float, double, or bfloat16 where the CPU has its instructions
  void* kept;
  int64_t kept_bytes;
  int64_t thread_scratch_bytes;  // the limit on all threads' own arrays together
};

struct TileForward : TileSweep {
  void* stats;
  // For topk: each row's largest logits and their columns, best first.
  int64_t best_count;
  void* best_logits;
  int64_t* best_columns;
};

struct TileBackward : TileSweep {
  const void* row_grads;
  double input_factor;
  Matrix grad_input;
  Matrix grad_weight;
  void* grad_bias;
};

}  // namespace torch_ext::fc_softmax

namespace torch_ext {
TE_DECLARE_CPU_KERNEL(fc_softmax::TileForward);
TE_DECLARE_CPU_KERNEL(fc_softmax::TileBackward);
}  // namespace torch_ext
