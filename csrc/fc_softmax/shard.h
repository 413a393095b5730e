// One rank's part of a call: its classes, and the rows prepared for a sweep over them.
#pragma once

#include <c10/util/FunctionRef.h>

#include "fc_softmax/ranks/ranks.h"
#include "fc_softmax/sweep.h"

namespace torch_ext::fc_softmax {

struct Layer {
  at::Tensor weight;
  MaybeTensor bias;
  MaybeTensor class_weight;  // of all ranks' classes
};

// See SweepInputs. Either may be undefined.
struct Sample {
  at::Tensor classes;
  at::Tensor correction;
};

// Some rows, ready to be swept past some classes.
struct Pass {
  bool has_work() const { return inputs.rows() > 0 && inputs.classes() > 0; }

  // Completes `stats`.
  void forward() const;
  void backward(const at::Tensor& row_grads, const LayerGrads& grads);

  const Sweep& sweep;
  SweepInputs inputs;
  at::Tensor stats;  // this rank's entries of StatsByRank
};

class Shard {
 public:
  Shard(const Group& group, const Options& options, const Layer& layer, const Sample& sample = {})
      : Shard(classes_of(group.rank(), group.size(), options.total_classes).begin, options, layer,
              sample) {}

  Pass start(Phase phase, const Batch& batch, const at::Tensor& kept = {}) const;

  // A range of this one's columns.
  Shard narrow(int64_t first, int64_t count) const;
  // For work on the targets alone: calls body(first row, pass) for some rows at a time, with as
  // many columns, among which are their targets in this shard. That has to have classes.
  void for_each_target_sweep(const Batch& batch, Phase phase,
                             c10::function_ref<void(int64_t, Pass&)> body) const;

  const Options& options() const { return inputs_.options; }
  const Layer& layer() const { return layer_; }
  int64_t columns() const { return inputs_.classes(); }
  at::TensorOptions accumulator() const { return inputs_.accumulator(); }
  const Sweep& sweep() const { return Sweep::on(layer_.weight.device()); }

 private:
  Shard(int64_t first_class, const Options& options, const Layer& layer, const Sample& sample);

  int64_t first_class_;
  Layer layer_;
  SweepInputs inputs_;  // without rows
};

// Every rank's statistics, once the sweeps are done.
struct RankStats {
  RankStats(const Group& group, const at::Tensor& own)
      : tensor(group.size() > 1 ? group.all_gather(own) : own),
        view{tensor.const_data_ptr(), group.size(), own.size(0)} {}

  at::Tensor tensor;
  StatsByRank view;
};

// For forward to keep things in: `bytes`, or under the default workspace as many as there is room
// for.
at::Tensor allocate_kept(c10::SymInt bytes, const at::Tensor& weight, const Options& options);

}  // namespace torch_ext::fc_softmax
