#pragma once

#include "core/dtype.h"
#include "core/kernel.h"

namespace torch_ext {
namespace optim {

enum class Rule : uint8_t { Sgd, Momentum, AdamW, RowwiseAdagrad };

// Each rule reads only its own.
struct Options {
  double lr;
  double weight_decay;
  double momentum;
  bool nesterov;
  double beta1;
  double beta2;
  double eps;
  double step;  // counts this one
};

// A tensor as a matrix: its first dimension gives the rows, and all others the columns.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;
  const int64_t* offsets = nullptr;  // of each column within its row; null if they are adjacent

  template <class T>
  TE_HOST_DEVICE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }

  TE_HOST_DEVICE int64_t offset(int64_t column) const {
    return offsets != nullptr ? offsets[column] : column;
  }
};

// The entries of a gradient, each a row's id and its values. A run of equal ids is summed.
struct Gradient {
  Rows values;
  const int64_t* ids;    // ascending and in range; null for a dense gradient
  const int64_t* order;  // each entry's row in `values`; null if they are in order
  int64_t entries;

  TE_HOST_DEVICE int64_t id(int64_t entry) const { return ids != nullptr ? ids[entry] : entry; }

  template <class T>
  TE_HOST_DEVICE const T* row(int64_t entry) const {
    return values.row<const T>(order != nullptr ? order[entry] : entry);
  }

  TE_HOST_DEVICE bool starts_run(int64_t entry) const {
    return entry == 0 || id(entry - 1) != id(entry);
  }

  TE_HOST_DEVICE int64_t end_of_run(int64_t entry) const {
    int64_t end = entry + 1;
    while (end < entries && !starts_run(end)) ++end;
    return end;
  }
};

constexpr int kMostArrays = 3;

// Updates the rows that are in the gradient, and touches no others.
struct StepRowsArgs {
  Rule rule;
  Options options;
  Gradient grad;
  Rows arrays[kMostArrays];  // the parameter, then each state of its shape
  Rows row_sums;             // RowwiseAdagrad's state, in the Accumulator of `dtype`
  int64_t columns;
  ScalarType dtype;

  bool has_adjacent_columns() const {
    bool adjacent = grad.values.offsets == nullptr;
    for (const Rows& array : arrays) adjacent = adjacent && array.offsets == nullptr;
    return adjacent;
  }
};

// The Euclidean norm of each run's sum, at its first entry, and zero at the others. The values are
// float32, with adjacent columns.
struct RowNormsArgs {
  Gradient grad;
  int64_t columns;
  float* norms;
};

}  // namespace optim

TE_DECLARE_KERNEL(optim::StepRowsArgs);
TE_DECLARE_CUDA_KERNEL(optim::RowNormsArgs);

}  // namespace torch_ext
