// One rank's part of a call: its classes, and the rows prepared for the sweep over them.
#pragma once

#include "fc_softmax/ranks/ranks.h"
#include "fc_softmax/sweep.h"

namespace torch_ext::fc_softmax {

using MaybeTensor = std::optional<at::Tensor>;

// The size of the list that draw_sample() returns.
c10::SymInt sample_capacity(const c10::SymInt& rows, int64_t classes, const Options& options);

// Sorted local ids: the batch's classes in this shard, and others by their `noise`. Where fewer
// than sample_capacity() are wanted, the list ends in ids past the shard.
at::Tensor draw_sample(const at::Tensor& noise, const at::Tensor& targets, ClassRange classes,
                       const Options& options);

struct Shard {
  // `sample` comes from draw_sample(), and is read only if the options ask for sampling.
  Shard(Phase phase, const Group& group, const Options& options, const Batch& batch,
        const at::Tensor& weight, const MaybeTensor& bias, const MaybeTensor& class_weight,
        const at::Tensor& sample, const at::Tensor& kept);

  bool has_work() const { return inputs.rows() > 0 && inputs.classes() > 0; }

  const Sweep& sweep;
  at::TensorOptions accumulator;
  SweepInputs inputs;
  at::Tensor stats;  // this rank's entries of StatsByRank; the sweep has yet to add its part
};

// Every rank's statistics, once the sweeps are done.
struct RankStats {
  RankStats(const Group& group, const Shard& shard)
      : tensor(group.size() > 1 ? group.all_gather(shard.stats) : shard.stats),
        view{tensor.const_data_ptr(), group.size(), shard.stats.size(0)} {}

  at::Tensor tensor;
  StatsByRank view;
};

}  // namespace torch_ext::fc_softmax
