// From the names that ops take to c10d's objects. torch_ext/_groups.py describes the groups' names.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <array>
#include <string_view>

namespace torch_ext {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// In the order of Reduction.
constexpr std::array kReduceOps{c10d::ReduceOp::SUM, c10d::ReduceOp::AVG, c10d::ReduceOp::PRODUCT,
                                c10d::ReduceOp::MAX, c10d::ReduceOp::MIN};

ProcessGroupPtr resolve_group(std::string_view name);

}  // namespace torch_ext
