// How the ranks notice that some tool has taken their shards for copies of one tensor.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ext::fc_softmax {

// What a head knows of its shard, as an int64 tensor that torch_ext/_shards/mark.py keeps up. A
// shorter tensor leaves the last fields zero, and an empty one asks for no checks.
struct ShardRecord {
  int64_t first_class;
  int64_t end_class;
  int64_t total_classes;
  // The weight's, as it was loaded from a whole layer, which may rightly repeat its vectors.
  int64_t loaded_fingerprint;
  // That of a gradient or an optimizer's state which may have come from another rank.
  int64_t suspect_fingerprint;
  // The logarithm of the factor by which the last gradient was scaled, as clipping does.
  double log_gradient_scale;
};

constexpr int64_t kShardRecordFields = sizeof(ShardRecord) / sizeof(int64_t);

// A hash, of shape [1], of a few hundred elements of `shard`, or with `every_class` of at least one
// in each row. It is 0, which matches nothing, where the rows look alike: equal shards are natural
// while all classes have one vector, as after an initialisation with zeros.
at::Tensor fingerprint(const at::Tensor& shard, bool every_class);

}  // namespace torch_ext::fc_softmax
