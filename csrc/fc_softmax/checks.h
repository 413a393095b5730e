// Argument checks of the public ops. `op` begins each message.
#pragma once

#include <torch_ext/fc_softmax.h>

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

// Checks the options' values and converts them.
Options parse_options(const char* op, const FCSoftmaxOptions& given, bool has_bias);

// Returns the dtype in which the GEMMs run.
ScalarType check_layer(const char* op, const at::Tensor& input, const at::Tensor& weight,
                       const MaybeTensor& bias);

void check_target(const char* op, const at::Tensor& input, const at::Tensor& target,
                  const MaybeTensor& class_weight, int64_t total_classes);

}  // namespace torch_ext::fc_softmax
