// A sweep is one pass of all rows over one rank's classes. It is all the work on vectors, and all
// that a device has to supply. Each row's target, and the classes in its list, are left out of the
// GEMMs' results, and dealt with apart, in the accumulator's precision.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "fc_softmax/matrix.h"
#include "fc_softmax/options.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

inline void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

inline at::Tensor dense_as(const at::Tensor& tensor, ScalarType dtype) {
  return tensor.to(dtype).contiguous();
}

inline Matrix matrix_of(const at::Tensor& tensor, const at::Tensor& row_ids = {}) {
  if (!tensor.defined()) return {};
  return {data_or_null(tensor), tensor.scalar_type(), tensor.stride(0), tensor.stride(1),
          static_cast<const int64_t*>(data_or_null(row_ids))};
}

// All but `input` and `weight` are contiguous. From `bias` on they may be undefined, and those that
// hold real numbers have the accumulator's dtype.
struct SweepInputs {
  Phase phase;
  Options options;
  at::Tensor input;       // [rows, features]
  at::Tensor gemm_input;  // on a GPU, the rows as the GEMMs read them: [rows, padded features]
  at::Tensor columns;     // [rows]: each target's place among classes(), kElsewhere or kIgnored
  at::Tensor weight;
  at::Tensor sample;        // the weight's rows that take part, sorted; undefined for all
  at::Tensor bias;          // [classes()], times the formula's dot_scale
  at::Tensor class_weight;  // [classes()], only under label smoothing
  at::Tensor correction;    // [classes()]: 1 / q, a factor on each exponential but the target's
  at::Tensor margins;       // [rows] Margins; see Formula::margins()
  // [rows, any number]: distinct columns other than the target's, in any order, or kElsewhere.
  at::Tensor listed;
  // For each listed column, forward writes its logit here, and backward reads that logit's
  // gradient.
  at::Tensor listed_values;
  at::Tensor kept;  // bytes that forward leaves for backward; there may be fewer than it asked for
  // An earlier forward, with other rows, has had these classes and these kept bytes.
  bool follows_block = false;
  // For comparing targets with other classes. On the CPU, each target's logit is then the GEMM's,
  // which has the same bits for equal vectors in all such sweeps.
  bool compares_targets = false;

  int64_t rows() const { return input.size(0); }
  int64_t classes() const { return sample.defined() ? sample.size(0) : weight.size(0); }
  int64_t features() const { return weight.size(1); }
  at::TensorOptions accumulator() const {
    return weight.options().dtype(options.accumulator_dtype());
  }
  RowKernel items(int64_t count) const { return options.items(count); }
};

// Undefined ones are not wanted.
struct LayerGrads {
  at::Tensor input;
  at::Tensor weight;  // [classes(), features]
  at::Tensor bias;    // [classes()], in the accumulator's dtype: by the bias without dot_scale
  // [rows] Margins, zeroed. The scale's is complete only if `input` is wanted too.
  at::Tensor margins;
  double input_factor = 1;   // for `input` alone
  bool accumulates = false;  // into `weight`, which then has the accumulator's dtype, and `bias`
  bool is_last = true;       // until the sweep that says so, `weight` may hold an unfinished sum
  // If set, a sweep may call it once `input` is complete and there is still work on `weight`.
  std::function<void()> on_input_ready;
};

// What the planner needs to know of a device.
struct BlockSizes {
  int64_t logit_bytes;    // of one kept logit, with a share of all else that grows with them
  int64_t free_bytes;     // kept logits up to this size are not worth saving
  int64_t rows;           // a block of this many runs at full speed
  int64_t least_rows;     // with fewer, recomputing the logits is quicker
  int64_t row_bytes = 0;  // what a row takes beside its logits, if that counts toward free_bytes
};

// Each row's largest logits and their columns, best first. A listed class has -inf. Those of
// ignored rows mean nothing, but are written, as they go to the other ranks.
struct BestLogits {
  at::Tensor logits;
  at::Tensor columns;
};

class Sweep {
 public:
  static const Sweep& on(c10::Device device);

  // The size of SweepInputs::kept, for at most `classes` classes.
  virtual c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                                 const at::Tensor& weight, const Options& options) const = 0;

  // Nothing if the sweep gains nothing by keeping logits. With `on_any_card`, the answer is the
  // same for all devices of this type.
  virtual std::optional<BlockSizes> block_sizes(const at::Tensor& weight, const Options& options,
                                                bool on_any_card) const = 0;

  // `bytes`, or fewer if the weight's device has no room for that many.
  virtual int64_t affordable(int64_t bytes, const at::Tensor& /*weight*/) const { return bytes; }

  // Fills in the columns, and starts `stats`, a RowStats per row. It precedes each of the others.
  virtual void prepare(SweepInputs& inputs, const TargetColumns& targets,
                       const at::Tensor& stats) const = 0;

  // The following are called only if there are rows and classes. These two complete `stats`.
  virtual void forward(const SweepInputs& inputs, const at::Tensor& stats) const = 0;
  virtual BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                          int64_t count) const = 0;

  // For each row, how many logits are above its threshold, as int64. The target and the listed
  // classes do not count. `stats` is scratch.
  virtual at::Tensor count_above(const SweepInputs& inputs, const at::Tensor& stats,
                                 const at::Tensor& thresholds) const = 0;

  // `row_grads` has a RowGrad per row.
  virtual void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                        const LayerGrads& grads) const = 0;

 protected:
  ~Sweep() = default;
};

const Sweep& cpu_sweep();
const Sweep& cuda_sweep();

}  // namespace torch_ext::fc_softmax
