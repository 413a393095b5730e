// From a sweep's gradients to those of an op's arguments, for the loss and the log-probabilities.
#pragma once

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

// The places in the list that a backward op returns. What the options do not ask for is empty.
// With `sparse`, the weight and the bias have a row for each column.
enum GradPlace : uint8_t { kInputGrad, kWeightGrad, kBiasGrad, kMarginsGrad, kGradPlaces };

// Room for those that the options ask for. The layer's have `columns` rows.
LayerGrads allocate_grads(const Group& group, const Shard& shard, int64_t rows, int64_t columns,
                          ScalarType input_dtype, ScalarType weight_dtype);

// Calls fill(), which fills in `grads`. Then it sums the gradients of the input and the margins
// over the shards, and keeps this rank's rows. The margins' get a last row, for the scalars. The
// input's exchange starts as soon as the sweep allows.
void fill_and_reduce(const Group& group, const Options& options, int64_t own_rows,
                     ScalarType input_dtype, LayerGrads& grads, c10::function_ref<void()> fill);

// Looks for values that are not finite in a shard's gradients. Beyond float16, it reads them only
// if something that they are proportional to is huge itself.
class OverflowSearch {
 public:
  // Undefined `factors` are skipped.
  OverflowSearch(const Options& options, at::TensorList factors);

  // [1]: NaN if `grad`, times the scalar `factor` and rounded to `dtype`, is not finite, or else
  // zero. `grad` is contiguous, or undefined.
  at::Tensor in(const at::Tensor& grad, std::optional<ScalarType> dtype = {},
                const at::Tensor& factor = {}) const;

 private:
  const Options& options_;
  at::Tensor magnitude_;
};

// The gradient that comes in for each row of all ranks. The objective is the mean over ranks of
// what each calls backward on, which under replicated_input is the same on all.
at::Tensor gather_incoming(const Group& group, const Options& options, const at::Tensor& own,
                           int64_t rows);

// In the parameter's dtype and, unless the options say `sparse`, its shape.
at::Tensor to_parameter(const at::Tensor& by_column, const at::Tensor& parameter,
                        const at::Tensor& sample, const Options& options);

// The whole of backward, once each row's RowGrad is known.
std::vector<at::Tensor> sweep_back(const Group& group, const Shard& shard, Pass& pass,
                                   const at::Tensor& row_grads, const at::Tensor& input);

// Its results, without values.
std::vector<at::Tensor> allocate_like_grads(const at::Tensor& input, const Layer& layer,
                                            const Options& options);

at::Tensor or_empty(const at::Tensor& tensor, const at::Tensor& like);

}  // namespace torch_ext::fc_softmax
