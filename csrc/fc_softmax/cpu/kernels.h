// The CPU's sweep over classes (see ../sweep.h), on raw pointers.
#pragma once

#include "fc_softmax/cpu/tuning.h"
#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

namespace torch_ext::fc_softmax {

constexpr int64_t kKeptHeaderBytes = 128;  // see kept.h; with room to align what follows

// Untyped arrays hold the accumulator's type, and are null when absent.
struct CpuSweepArgs {
  Matrix input;
  const int64_t* columns;
  const void* margins;
  const int64_t* listed;
  void* listed_values;
  int64_t list_size;
  int64_t row_count;
  Matrix weight;
  const void* bias;
  const void* class_weight;
  const void* correction;
  int64_t class_count;
  int64_t features;
  Formula formula;
  ScalarType gemm_dtype;  // float, double, or bfloat16 where the CPU has its instructions
  void* kept;
  int64_t kept_bytes;
  int64_t scratch_bytes;  // the limit on all threads' own arrays together
  bool compares_targets;
};

struct CpuForward : CpuSweepArgs {
  void* stats;
  // For topk: each row's largest logits and their columns, best first.
  int64_t best_count;
  void* best_logits;
  int64_t* best_columns;
  // For target_rank, in place of the statistics: how many logits lie above each row's threshold.
  const void* thresholds;
  int64_t* counts;
};

struct CpuBackward : CpuSweepArgs {
  const void* row_grads;
  double input_factor;
  Matrix grad_input;
  Matrix grad_weight;
  void* grad_bias;
  void* grad_margins;
  bool accumulates;  // into the gradients of weight and bias
};

}  // namespace torch_ext::fc_softmax

namespace torch_ext {
TE_DECLARE_CPU_KERNEL(fc_softmax::CpuForward);
TE_DECLARE_CPU_KERNEL(fc_softmax::CpuBackward);
}  // namespace torch_ext
