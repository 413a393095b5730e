// Row kernels that pass over a whole gradient only if a number on the device says so. The host
// could not look at that number without waiting. An item is a span of the gradient.
#pragma once

#include "fc_softmax/matrix.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

struct SpanKernel : RowKernel {
  static constexpr bool kWarpPerItem = true;
  static constexpr int64_t kSpan = 8192;
  Matrix values;  // one row
  int64_t count;
  const void* factor;  // a scalar, or null for 1

  template <class A>
  TE_HOST_DEVICE A read_factor() const {
    return factor != nullptr ? *static_cast<const A*>(factor) : 1;
  }

  TE_HOST_DEVICE int64_t end_of(int64_t item) const {
    return (item + 1) * kSpan < count ? (item + 1) * kSpan : count;
  }
};

// out = values * factor, in place or into a narrower dtype.
struct ScaleValues : SpanKernel {
  Matrix out;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const A by = read_factor<A>();
    if (by == 1 && out.data == values.data) return;
    Warp::fill(out, item * kSpan, end_of(item),
               [&](int64_t i) { return values.load<A>(0, i) * by; });
  }
};

// Marks a span by NaN if one of its values, times the factor, is not below `limit` in size, and
// otherwise by zero.
struct FindOverflow : SpanKernel {
  // What a gradient is proportional to has to grow this large before float32's range is in reach.
  // That leaves 2^80 for the number of rows, the scale, and a class vector's inverse norm.
  static constexpr double kHarmless = 0x1p48;
  const void* magnitude;  // a scalar, to compare with that. If null, the values are always read.
  double limit;
  void* marks;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    int overflows = 0;
    if (magnitude == nullptr || !(*static_cast<const A*>(magnitude) < A(kHarmless))) {
      const A by = read_factor<A>();
      overflows = Warp::sum(end_of(item) - item * kSpan, [&](int64_t i) {
        return std::abs(values.load<A>(0, item * kSpan + i) * by) < A(limit) ? 0 : 1;
      });
    }
    if (!Warp::is_first()) return;
    static_cast<A*>(marks)[item] = overflows > 0 ? std::numeric_limits<A>::quiet_NaN() : 0;
  }
};

}  // namespace torch_ext::fc_softmax

namespace torch_ext {
TE_DECLARE_CUDA_KERNEL(fc_softmax::ScaleValues);
TE_DECLARE_KERNEL(fc_softmax::FindOverflow);
}  // namespace torch_ext
