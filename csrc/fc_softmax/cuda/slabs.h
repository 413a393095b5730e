// One GPU sweep's view of the classes: how they are cut into slabs, what forward keeps of them,
// and the products and passes on a slab.
#pragma once

#include "fc_softmax/cuda/kernels.h"
#include "fc_softmax/sweep.h"

namespace torch_ext::fc_softmax {

// out = a b, or out += a b. `out` may be float32 where the factors are narrower.
void multiply_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b,
                   bool accumulate = false);

// The gradients by all logits but the targets'. Undefined ones are not wanted.
struct SweepGrads {
  at::Tensor operand;  // in the accumulator's dtype; ignored rows are left unwritten
  at::Tensor weight;   // only the sample's rows are written
  at::Tensor bias;
};

// The bytes of SweepInputs::kept hold, each if there is room: the inverse norms, a copy of the
// weight for the products, and a payload that the sweep is free to use.
struct KeptSizes {
  KeptSizes(const c10::SymInt& rows, const c10::SymInt& classes, const at::Tensor& weight,
            const Options& options);

  c10::SymInt padded_classes;
  bool copies_weight;  // the products cannot read it as it is
  c10::SymInt norms;
  c10::SymInt copy;
  c10::SymInt tile;     // as much of the logits as the workspace has room for
  c10::SymInt scratch;  // the allowance for memory that is not kept
};

class Slabs {
 public:
  explicit Slabs(const SweepInputs& inputs);

  // Cuts `range` into slabs whose scratch fits the allowance. A tile entry takes `entry_bytes`.
  std::vector<Slab> cut(Slab range, int64_t entry_bytes) const;
  Slab all() const { return {0, inputs.classes()}; }

  // The next `sizes` elements of the payload, or an undefined tensor if there is no room.
  at::Tensor take(c10::IntArrayRef sizes, ScalarType dtype);
  // As many classes' tile as the rest of the payload holds, maybe none.
  at::Tensor take_tile();

  // [classes, padded features], valid until the next call.
  at::Tensor vectors(Slab slab);
  bool has_all_vectors() const { return !sizes_.copies_weight || kept_copy_.defined(); }
  at::Tensor scratch_tile(Slab slab, ScalarType dtype) const;
  TileLogits logits(Slab slab, const at::Tensor& tile) const;

  // Fills in the slab's share of `grads`, from the gradient by its dot products with `rows`.
  void add_grads(Slab slab, const at::Tensor& grad_tile, const at::Tensor& vectors,
                 const at::Tensor& rows, const SweepGrads& grads) const;
  FinishClasses finish(Slab slab, const at::Tensor& vectors, const at::Tensor& grad_weight) const;

  // Nearly all of p / N underflows in float16, so there the tiles get the largest gain that is
  // safe. add_grads() takes it out of the weight's gradient, and remove_gain() out of the rest.
  at::Tensor apply_gain(const at::Tensor& row_grads);
  void remove_gain(const SweepGrads& grads) const;

  const SweepInputs& inputs;
  const at::TensorOptions accumulator;

 private:
  // Whether cuBLAS can write straight into a weight gradient of this dtype.
  bool takes_products(ScalarType grad_dtype) const;
  void* at_slab(const at::Tensor& values, Slab slab) const;

  KeptSizes sizes_;
  int64_t taken_ = 0;
  bool prepared_ = false;  // forward has filled in the norms and the copy
  at::Tensor inverse_norms_;
  at::Tensor kept_copy_;
  at::Tensor bias_;
  at::Tensor class_weight_;
  at::Tensor inverse_gain_;
};

}  // namespace torch_ext::fc_softmax
