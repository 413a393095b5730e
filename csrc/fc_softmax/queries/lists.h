// The classes that a call lists for each row: those to exclude, or to give log-probabilities for.
#pragma once

#include "fc_softmax/call.h"

namespace torch_ext::fc_softmax {

// For a public op: checks `exclude`, and sets the call's lists.
void list_excluded(const char* op, const at::Tensor& input, const MaybeTensor& exclude, Call& call);

// For an internal op: all ranks' rows, checked. `own` may lack targets.
Batch share_listed_rows(const char* op, const Group& group, const Options& options,
                        const at::Tensor& weight, const MaybeTensor& shard_record,
                        const c10::SymInt& rank_rows, Batch own);

// Has the pass leave out the batch's lists, and zeroes their values. Returns ListColumns::firsts.
at::Tensor leave_out_lists(const Group& group, const Batch& batch, Pass& pass);

}  // namespace torch_ext::fc_softmax
