// One GPU sweep's view of the classes: how they are cut into slabs, what forward keeps of them, and
// the GEMMs and passes on a slab.
#pragma once

#include "fc_softmax/cuda/kernels.h"
#include "fc_softmax/sweep.h"

namespace torch_ext::fc_softmax {

// Columns of a tensor of RowGrads.
constexpr int64_t kGradMax = offsetof(RowGrad<float>, max) / sizeof(float);
constexpr int64_t kGradSoftmax = offsetof(RowGrad<float>, softmax) / sizeof(float);

// out = a b, or out += a b. `out` may be float32 where the factors are narrower.
void gemm_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b, bool accumulate = false);

// `bytes` if the weight's device can allocate that many, or else at most half of what it can. A
// traced call gets them all.
int64_t affordable_bytes(int64_t bytes, const at::Tensor& weight);

// Whether the logarithm of the sampling correction may simply be added to the logits, as a bias.
bool correction_is_bias(const Options& options);

// The gradients by all logits but the pairs'. Undefined ones are not wanted.
struct SweepGrads {
  at::Tensor gemm_input;  // in the accumulator's dtype; ignored rows are left unwritten
  at::Tensor weight;
  at::Tensor bias;
  bool accumulates = false;  // into `weight` alone
  bool is_last = true;       // see LayerGrads
};

// The bytes of SweepInputs::kept hold, each if there is room: the inverse norms, a copy of the
// weight for the GEMMs, and then whatever the sweep asks for with Slabs::take(). The first
// two are the same for all blocks of rows.
struct KeptSizes {
  KeptSizes(const c10::SymInt& rows, const c10::SymInt& classes, const at::Tensor& weight,
            const Options& options, bool sampled);

  c10::SymInt padded_classes;
  bool copies_weight;  // the GEMMs cannot read it as it is
  bool normalizes;     // that copy
  c10::SymInt norms;
  c10::SymInt copy;
  c10::SymInt scores;        // as much of the logits as the workspace has room for
  c10::SymInt exponentials;  // the same, in a form that needs no scratch if all of it is kept
  c10::SymInt scratch;       // the allowance for memory that is not kept
};

class Slabs {
 public:
  explicit Slabs(const SweepInputs& inputs, const SweepGrads& grads = {});

  // Cuts `range` into slabs whose scratch fits the allowance. A score takes `entry_bytes` of it.
  // Under kFusedUse no score reaches memory, or cuBLAS.
  static constexpr int64_t kFusedUse = -1;
  std::vector<Slab> cut(Slab range, int64_t entry_bytes) const;
  Slab all() const { return {0, inputs.classes()}; }

  // The next part of the kept bytes, or an undefined tensor if there is no room. Forward and
  // backward ask in the same order, and so get the same parts.
  at::Tensor take(c10::IntArrayRef sizes, ScalarType dtype);
  // [rows, classes] for as many classes as the rest of the kept bytes holds, maybe none.
  at::Tensor take_scores();

  // The slab's vectors as the GEMMs read them: [classes, padded features].
  at::Tensor vectors(Slab slab);
  bool has_all_vectors() const { return !sizes_.copies_weight || kept_copy_.defined(); }
  at::Tensor scratch_scores(Slab slab, ScalarType dtype) const;
  // Multiplies the rows by the slab's vectors, and masks the listed classes.
  void compute_scores(Slab slab, const at::Tensor& vectors, const at::Tensor& scores) const;
  // The arguments that tell a kernel how to turn these scores into logits.
  SlabLogits logits(Slab slab, const at::Tensor& scores) const;

  // Fills in the slab's share of the weight's gradient, from that by its dot products with `rows`.
  void add_weight_grad(Slab slab, const at::Tensor& grad_scores, const at::Tensor& vectors,
                       const at::Tensor& rows, const SweepGrads& grads) const;
  FinishClasses finish(Slab slab, const at::Tensor& vectors, const at::Tensor& grad_weight) const;

  // Loss scaling, for float16, in which nearly all of probability / rows would underflow. Returns
  // the RowGrads times the largest scale that is safe. add_weight_grad() takes the scale out of
  // the weight's gradient, and unscale() out of another.
  at::Tensor scale_grads(const at::Tensor& row_grads);
  void unscale(const at::Tensor& grad) const;

  const SweepInputs& inputs;
  const at::TensorOptions accumulator;

 private:
  // Whether cuBLAS can put its result straight into the weight's gradient.
  bool gemm_can_write(const SweepGrads& grads) const;
  void* at_slab(const at::Tensor& values, Slab slab) const;

  KeptSizes sizes_;
  int64_t taken_ = 0;
  bool prepared_;                // an earlier sweep has filled in the norms and the copy
  bool accumulates_;             // into the weight's gradient
  bool needs_raw_grad_ = false;  // scratch for cuBLAS's part of the weight's gradient
  at::Tensor inverse_norms_;
  at::Tensor kept_copy_;
  at::Tensor bias_;
  at::Tensor class_weight_;
  at::Tensor correction_;
  at::Tensor inverse_grad_scale_;
};

}  // namespace torch_ext::fc_softmax
