#pragma once

#include <algorithm>

#include "core/dtype.h"
#include "core/kernel.h"

namespace torch_ext::fc_softmax {

// A GPU's GEMMs read vectors that are padded to a multiple of this, which keeps them aligned.
constexpr int64_t kFeatureStep = 8;

// Of rows or classes.
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  Range block_at(int64_t first, int64_t size) const { return {first, std::min(first + size, end)}; }
};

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

  TE_HOST_DEVICE int64_t element_bytes() const {
    return dtype == ScalarType::Double ? 8 : dtype == ScalarType::Float ? 4 : 2;
  }

  // One row, as a matrix that needs no look-up.
  TE_HOST_DEVICE Matrix only(int64_t index) const {
    const int64_t stored = row_ids != nullptr ? row_ids[index] : index;
    return {static_cast<char*>(data) + stored * row_stride * element_bytes(), dtype, 0,
            column_stride};
  }

  // The dtype is a run-time branch: these serve work that does not grow with rows x classes.
  template <class A>
  TE_HOST_DEVICE A load(int64_t index, int64_t column) const {
    const int64_t at = column * column_stride;
    const bool wide = std::is_same_v<A, double> || dtype == ScalarType::Float;
#ifdef __CUDA_ARCH__
    // Without branches, so that a loop's loads can be in flight together.
    const A value = wide ? row<A>(index)[at] : 0;
    const uint16_t bits = wide ? 0 : row<uint16_t>(index)[at];
    const float half = c10::Half(bits, c10::Half::from_bits());
    return wide ? value : dtype == ScalarType::Half ? half : __uint_as_float(uint32_t{bits} << 16);
#else
    if (wide) return row<A>(index)[at];
    if (dtype == ScalarType::BFloat16) return row<c10::BFloat16>(index)[at];
    return row<c10::Half>(index)[at];
#endif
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
