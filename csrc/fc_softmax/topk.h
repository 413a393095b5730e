#pragma once

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

// The internal op: log-probabilities and classes, best first. Arguments are as loss_forward's.
std::tuple<at::Tensor, at::Tensor> topk(const at::Tensor& input, const at::Tensor& weight,
                                        const MaybeTensor& bias, const at::Tensor& shard_record,
                                        std::string_view group_name, c10::SymInt rank_rows,
                                        c10::ArrayRef<double> reals, c10::IntArrayRef integers);

}  // namespace torch_ext::fc_softmax
