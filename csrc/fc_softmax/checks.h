// Argument checks of the public ops. `op` begins each message.
#pragma once

#include "fc_softmax/call.h"

namespace torch_ext::fc_softmax {

// Checks the options' values and converts them.
Options parse_options(const char* op, const FCSoftmaxOptions& given, bool has_bias);

// Returns the dtype in which the GEMMs run.
ScalarType check_layer(const char* op, const at::Tensor& input, const at::Tensor& weight,
                       const MaybeTensor& bias);

// One id for each row of `input`, or a list of them.
void check_ids(const char* op, const char* name, const at::Tensor& input, const at::Tensor& ids,
               bool is_list);

void check_class_weight(const char* op, const at::Tensor& input, const MaybeTensor& class_weight,
                        int64_t total_classes);

// Of a scale or a margin. Returns whether it is a scalar, and not a value for each row.
bool check_margin(const char* op, const char* name, const at::Tensor& margin,
                  const at::Tensor& input, bool may_vary);

// The values of all ranks' ids and margins, so that all ranks raise. On a GPU they are asserted on
// the device, the targets and margins by the sweep.
void check_rows(const char* op, const Batch& batch, const Options& options);

}  // namespace torch_ext::fc_softmax
