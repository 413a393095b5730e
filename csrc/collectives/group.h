// Collectives that give the same values on every backend. They return new contiguous tensors and
// know nothing of autograd. With NCCL they run on the current stream and never wait on the host.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string_view>

#include "core/reduction.h"

namespace torch_ext {

class Transport;

class Group {
 public:
  // Takes a name from torch_ext/_groups.py, or any that c10d has registered. The empty name is a
  // group of this process alone.
  explicit Group(std::string_view name);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  // Concatenates along dimension 0. A scalar counts as one row.
  at::Tensor all_gather(const at::Tensor& input) const;
  at::Tensor reduce_scatter(const at::Tensor& input, Reduction reduction) const;
  at::Tensor all_reduce(const at::Tensor& input, Reduction reduction) const;
  // Block r of dimension 0 goes to rank r, and block r of the result comes from it.
  at::Tensor all_to_all(const at::Tensor& input) const;

  // Gives a collective's result, when it is called.
  using Pending = std::function<at::Tensor()>;
  // A sum by reduce_scatter, or else all_reduce, of contiguous float32 or float64. It may overwrite
  // `input`. NCCL runs it beside what follows on the current stream; other backends only once the
  // result is asked for. No other collective may come in between.
  Pending start_sum(const at::Tensor& input, bool scatters) const;

 private:
  std::shared_ptr<const Transport> transport_;  // null for a single rank
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace torch_ext
