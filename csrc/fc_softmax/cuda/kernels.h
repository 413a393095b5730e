// The fused passes between cuBLAS's products in a GPU's sweep (see sweep.h).
//
// A slab is a range of classes. Its tile is [rows, classes] in the products' dtype, with rows
// padded to 16 bytes. Untyped arrays hold the accumulator's type, and are null when absent.
// Per-class arrays begin at the slab's first class, and are padded to a multiple of kSlabStep.
#pragma once

#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

namespace torch_ext::fc_softmax {

constexpr int64_t kSlabStep = 128;

struct Slab {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
};

// Finds the slab's inverse norms, or copies its vectors for the products, or both. In that case
// the copies are normalised.
struct PrepareClasses {
  Slab slab;
  Matrix weight;
  int64_t features;
  void* inverse_norms;
  Matrix copy;
};

// logit = softcap(scale * class_scale * tile + bias)
struct TileLogits {
  Slab slab;
  Matrix tile;
  int64_t rows;
  const int64_t* columns;
  double scale;
  const void* class_scale;
  const void* bias;
  const void* class_weight;
  Formula formula;
};

// Merges the tile into the rows' RowStats.
struct TileStats : TileLogits {
  void* stats;
  bool store_logits;
};

// Writes the gradient by the tile's entries. `out` may be the tile itself.
struct TileGrad : TileLogits {
  const void* row_grads;
  Matrix out;
};

// From the gradient by the vectors that the products read, to the weight's. `raw` may be `out`.
struct FinishClasses {
  Slab slab;
  Matrix raw;
  Matrix vectors;
  int64_t features;
  const void* inverse_norms;
  bool normalized;     // whether `vectors` are
  const void* factor;  // a scalar
  Matrix out;
};

}  // namespace torch_ext::fc_softmax

namespace torch_ext {
TE_DECLARE_CUDA_KERNEL(fc_softmax::PrepareClasses);
TE_DECLARE_CUDA_KERNEL(fc_softmax::TileStats);
TE_DECLARE_CUDA_KERNEL(fc_softmax::TileGrad);
TE_DECLARE_CUDA_KERNEL(fc_softmax::FinishClasses);
}  // namespace torch_ext
