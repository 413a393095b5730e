// How a head's ranks share its classes, and agree on a call before any rows move.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "collectives/group.h"
#include "fc_softmax/matrix.h"
#include "fc_softmax/options.h"

namespace torch_ext::fc_softmax {

Range classes_of(int64_t rank, int64_t ranks, int64_t total_classes);

// What each rank says, so that a mistake on one is an error on all.
struct Declaration {
  std::string_view op;
  Options options;
  at::Tensor weight;
  at::Tensor record;  // see shard_record.h
  int64_t rows = 0;
  std::string mistake;    // what was wrong with this rank's arguments, if anything
  int64_t mode = 0;       // whatever else must be the same on all ranks
  int64_t list_size = 0;  // how many classes it lists for each row
};

struct Agreement {
  // Of one rank with itself, but for the rows and lists.
  static Agreement of(const Options& options) {
    return {.input_grad = options.input_grad,
            .layer_grad = options.weight_grad || options.bias_grad,
            .margins_grad = options.margins_grad,
            .default_workspace = options.default_workspace,
            .workspace_bytes = static_cast<int64_t>(options.workspace_bytes)};
  }

  int64_t max_rows;
  int64_t list_size;  // the longest
  // Some rank needs its input's gradient, or needs none at all while others run backward. They
  // will wait for that rank, so it must be given a gradient to compute.
  bool input_grad;
  bool layer_grad;  // on any rank, as is the next
  bool margins_grad;
  bool default_workspace;   // on all
  int64_t workspace_bytes;  // the least
};

// Raises on every rank unless all declare the same call, and their shards are sound. With static
// rows on a GPU that is a device-side assertion, and the result is this rank's own.
Agreement agree(const Group& group, const Declaration& declaration);

}  // namespace torch_ext::fc_softmax
