#pragma once

#include "core/dtype.h"
#include "core/kernel.h"

namespace torch_ext::fc_softmax {

// Rows of the operand are padded to a multiple of this, which keeps a GPU's products aligned.
constexpr int64_t kFeatureStep = 8;

// A matrix of any floating dtype and strides. Null data means that it is absent.
struct Matrix {
  void* data = nullptr;
  ScalarType dtype = ScalarType::Float;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  const int64_t* row_ids = nullptr;  // under sampling, the stored row behind each row

  template <class T>
  TE_HOST_DEVICE T* row(int64_t index) const {
    return static_cast<T*>(data) + (row_ids != nullptr ? row_ids[index] : index) * row_stride;
  }

  // The dtype is a run-time branch: these serve work that does not grow with rows x classes.
  template <class A>
  TE_HOST_DEVICE A load(int64_t index, int64_t column) const {
    const int64_t at = column * column_stride;
    if (std::is_same_v<A, double> || dtype == ScalarType::Float) return row<A>(index)[at];
    if (dtype == ScalarType::BFloat16) return row<c10::BFloat16>(index)[at];
    return row<c10::Half>(index)[at];
  }

  template <class A>
  TE_HOST_DEVICE void store(int64_t index, int64_t column, A value) const {
    const int64_t at = column * column_stride;
    if (std::is_same_v<A, double> || dtype == ScalarType::Float) {
      row<A>(index)[at] = value;
    } else if (dtype == ScalarType::BFloat16) {
      row<c10::BFloat16>(index)[at] = static_cast<float>(value);
    } else {
      row<c10::Half>(index)[at] = static_cast<float>(value);
    }
  }
};

}  // namespace torch_ext::fc_softmax
