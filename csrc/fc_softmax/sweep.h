// The sweep over one rank's classes: all the work that grows with rows x classes, and all that a
// device has to supply. It leaves each row's target out; row_kernels.h deals with that.
#pragma once

#include <ATen/core/Tensor.h>

#include "fc_softmax/matrix.h"
#include "fc_softmax/options.h"

namespace torch_ext::fc_softmax {

inline void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

inline Matrix matrix_of(const at::Tensor& tensor, const at::Tensor& row_ids = {}) {
  if (!tensor.defined()) return {};
  return {data_or_null(tensor), tensor.scalar_type(), tensor.stride(0), tensor.stride(1),
          static_cast<const int64_t*>(data_or_null(row_ids))};
}

enum class Phase : uint8_t { Forward, Backward };

// Vectors are contiguous, in the accumulator's dtype, and may be undefined.
struct SweepInputs {
  Phase phase;
  Options options;
  at::Tensor operand;  // [rows, padded features]
  at::Tensor columns;  // [rows]
  at::Tensor weight;
  at::Tensor sample;        // the weight's rows that take part, sorted; undefined for all
  at::Tensor bias;          // [classes()]
  at::Tensor class_weight;  // [classes()], only under label smoothing
  at::Tensor kept;          // bytes that forward leaves for backward

  int64_t rows() const { return operand.size(0); }
  int64_t classes() const { return sample.defined() ? sample.size(0) : weight.size(0); }
  int64_t features() const { return weight.size(1); }
};

// Undefined ones are not wanted.
struct SweepGrads {
  at::Tensor operand;  // in the accumulator's dtype; ignored rows are left unwritten
  at::Tensor weight;   // only the sample's rows are written
  at::Tensor bias;
};

// Each row's largest logits and their columns, in no order.
struct BestLogits {
  at::Tensor logits;
  at::Tensor columns;
};

class Sweep {
 public:
  static const Sweep& on(c10::Device device);

  virtual ScalarType operand_dtype(const Options& options) const = 0;

  // The size of SweepInputs::kept, for at most `classes` classes.
  virtual c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                                 const at::Tensor& weight, const Options& options) const = 0;

  // These merge the classes into `stats`, a RowStats per row. There are rows and classes.
  virtual void forward(const SweepInputs& inputs, const at::Tensor& stats) const = 0;
  virtual BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                          int64_t count) const = 0;

  virtual void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                        const SweepGrads& grads) const = 0;

 protected:
  ~Sweep() = default;
};

const Sweep& tile_sweep();  // CPU
const Sweep& slab_sweep();  // CUDA

}  // namespace torch_ext::fc_softmax
