// From the names that ops take to process groups. torch_ext/_groups.py describes the names.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <string_view>

namespace torch_ext {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

ProcessGroupPtr resolve_group(std::string_view name);

}  // namespace torch_ext
