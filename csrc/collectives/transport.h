// Chooses, for dense tensors, between a backend's own reduction and moving bytes to reduce here.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "collectives/names.h"
#include "core/reduction.h"

namespace torch_ext {

// For a group of two or more ranks.
class Transport {
 public:
  explicit Transport(ProcessGroupPtr group);

  // The input as the calls below take it.
  at::Tensor stage(const at::Tensor& input) const;
  // The input may be this rank's block of the output.
  void all_gather(at::Tensor input, at::Tensor output) const;
  // `parts` gives the bytes to and from each rank, unless they are equal.
  void all_to_all(const at::Tensor& input, const at::Tensor& output,
                  std::vector<int64_t> parts = {}) const;
  void reduce_scatter(at::Tensor input, at::Tensor output, Reduction reduction) const;
  // It may replace the output by one with room for padding.
  void all_reduce(const at::Tensor& input, at::Tensor& output, Reduction reduction) const;

  // Whether start_sum() takes it: a reduce-scatter, or an all-reduce if `output` is `input`.
  bool has_own_stream(const at::Tensor& input) const;
  c10::intrusive_ptr<c10d::Work> start_sum(at::Tensor input, at::Tensor output) const;

 private:
  enum class Kind : uint8_t { Shm, Gloo, Other };

  Kind kind(c10::Device device) const;
  void wait_for(const c10::intrusive_ptr<c10d::Work>& work) const;
  void hang_up() const;
  bool is_gloo_pair(const at::Tensor& input) const;
  void swap(const at::Tensor& sent, const at::Tensor& received) const;
  bool is_latency_bound(const at::Tensor& input) const;
  bool prefers_native_all_reduce(const at::Tensor& input, Reduction reduction) const;
  template <class Options, class Call>
  void reduce_natively(const at::Tensor& output, Reduction reduction, const Call& call) const;

  ProcessGroupPtr group_;
  int rank_;
  int64_t ranks_;
};

}  // namespace torch_ext
