// The classes of a shard that take part in a step: the batch's own, and others at random.
//
// So that no shape depends on the targets, a sample is *padded* to its capacity with ids past the
// shard.
#pragma once

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

// The head's record of the batches so far, for the log q correction.
struct Counts {
  MaybeTensor by_class;  // [classes] ClassCounts
  MaybeTensor steps;
};

void check_counts(const Counts& counts, const at::Tensor& weight);

// How many classes a sample has, unless the batch holds more.
int64_t sample_share(int64_t classes, const Options& options);
// Zero without sampling.
c10::SymInt sample_capacity(const c10::SymInt& rows, int64_t classes, const Options& options);

// What draw_sample() needs of the generator. A compiler, or activation checkpointing, has to see
// this call in order to know that the op is random.
at::Tensor draw_seed(const at::Tensor& weight);

// Padded. The correction is empty unless the options ask for it. The step is counted, unless this
// is a recomputation during backward.
Sample draw_sample(const at::Tensor& seed, const at::Tensor& targets, const Group& group,
                   const Options& options, const Counts& counts);

// Cuts the padding off. Without sampling the result is undefined.
Sample unpadded(const Sample& sample, int64_t classes, const Options& options);

}  // namespace torch_ext::fc_softmax
