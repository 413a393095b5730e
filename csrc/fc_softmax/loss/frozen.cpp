#include "fc_softmax/loss/frozen.h"

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/loss/kernels.h"

namespace torch_ext::fc_softmax {

ClassSums::ClassSums(const Shard& shard, const Batch& batch, int64_t range, const at::Tensor& kept)
    : shard_(shard), batch_(batch) {
  const at::TensorOptions wide = shard.accumulator();
  const int64_t rows = batch.input.size(0);
  stats_ = allocate({rows, kRowStatsFields}, wide);
  const at::Tensor row_grads = allocate({rows, kRowGradFields}, wide);
  const at::Tensor decays = allocate({rows, 1}, wide);
  for (int64_t first = 0; first < shard.columns(); first += range) {
    Pass pass = shard.narrow(first, std::min(range, shard.columns() - first))
                    .start(Phase::Forward, batch, kept);
    pass.forward();
    launch(wide.device(),
           AddClassRange{shard.options().items(rows), pass.stats.const_data_ptr(), first == 0,
                         stats_.data_ptr(), row_grads.data_ptr(), decays.data_ptr()});
    const at::Tensor sums = allocate(batch.input.sym_sizes(), wide);
    pass.backward(row_grads, {.input = sums});
    sums_ = first == 0 ? sums : sums.addcmul_(sums_, decays);
  }
}

void ClassSums::backward(const at::Tensor& row_grads, const LayerGrads& grads) const {
  const at::TensorOptions wide = shard_.accumulator();
  const int64_t rows = sums_.size(0);
  const at::Tensor factors = allocate({rows, 1}, wide);
  const at::Tensor of_targets = allocate({rows, kRowGradFields}, wide);
  launch(wide.device(), SplitRowGrads{shard_.options().items(rows), row_grads.const_data_ptr(),
                                      stats_.const_data_ptr(), grads.input_factor,
                                      factors.data_ptr(), of_targets.data_ptr()});
  const at::Tensor terms = allocate(sums_.sym_sizes(), wide);
  shard_.for_each_target_sweep(batch_, Phase::Backward, [&](int64_t first, Pass& pass) {
    const int64_t count = pass.inputs.rows();
    pass.backward(of_targets.narrow(0, first, count),
                  {.input = terms.narrow(0, first, count), .input_factor = grads.input_factor});
  });
  grads.input.copy_(terms.addcmul_(sums_, factors));
}

}  // namespace torch_ext::fc_softmax
