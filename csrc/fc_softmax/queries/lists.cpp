#include "fc_softmax/queries/lists.h"

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/checks.h"
#include "fc_softmax/queries/kernels.h"

namespace torch_ext::fc_softmax {

void list_excluded(const char* op, const at::Tensor& input, const MaybeTensor& exclude,
                   Call& call) {
  if (!exclude) return;
  check_ids(op, "exclude", input, *exclude, /*is_list=*/true);
  const at::Tensor ids = flatten_rows(*exclude, 1).to(at::kLong);
  call.lists = ids.masked_fill(ids.lt(0), kNoClass);
}

Batch share_listed_rows(const char* op, const Group& group, const Options& options,
                        const at::Tensor& weight, const MaybeTensor& shard_record,
                        const c10::SymInt& rank_rows, Batch own) {
  own.has_targets = own.targets.defined();
  // Without targets, these only tell the rows from the ranks' padding.
  if (!own.has_targets && group.size() > 1) {
    own.targets = own.input.new_zeros({own.input.size(0)}, at::kLong);
  }
  Declaration declaration{op, options, weight, shard_record.value_or(at::Tensor()),
                          rank_rows.expect_int()};
  if (own.lists.defined()) declaration.list_size = own.lists.size(1);
  Batch batch = share_rows(group, declaration, own);
  check_rows(op, batch, options);
  return batch;
}

at::Tensor leave_out_lists(const Group& group, const Batch& batch, Pass& pass) {
  if (!batch.lists.defined()) return {};
  SweepInputs& inputs = pass.inputs;
  const Options& options = inputs.options;
  const auto [ids, places] = batch.lists.contiguous().sort(/*stable=*/true, 1, false);
  at::Tensor firsts = allocate(ids.sym_sizes(), ids.options());
  inputs.listed = allocate(ids.sym_sizes(), ids.options());
  inputs.listed_values = allocate(ids.sym_sizes(), inputs.accumulator()).zero_();
  const Range own = classes_of(group.rank(), group.size(), options.total_classes);
  launch(ids.device(), ListColumns{options.items(inputs.rows()), ids.const_data_ptr<int64_t>(),
                                   places.const_data_ptr<int64_t>(), ids.size(1),
                                   inputs.columns.const_data_ptr<int64_t>(), own.begin, own.size(),
                                   inputs.listed.data_ptr<int64_t>(), firsts.data_ptr<int64_t>()});
  return firsts;
}

}  // namespace torch_ext::fc_softmax
