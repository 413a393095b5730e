// Runs the row kernels on the CPU's threads.
#include <ATen/Parallel.h>

#include "fc_softmax/row_kernels.h"

namespace torch_ext {
namespace {

using fc_softmax::Matrix;

struct Loop {
  static bool is_first() { return true; }

  // The op has checked the ids already, and named the bad one.
  static void check_class_id(bool /*in_range*/) {}

  template <class Value>
  static void fill(const Matrix& row, int64_t begin, int64_t end, const Value& value) {
    for (int64_t i = begin; i < end; ++i) row.store(0, i, value(i));
  }

  // In double, which a long chain of additions needs in order to match a blocked product.
  template <class Term>
  static auto sum(int64_t count, const Term& term) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return static_cast<decltype(term(0))>(total);
  }
};

template <class Kernel>
void run_items(const Kernel& shared) {
  at::parallel_for(0, shared.items, Kernel::kWide ? 16 : 1024, [&](int64_t begin, int64_t end) {
    const Kernel kernel = shared;  // a local copy cannot alias the outputs
    for (int64_t item = begin; item < end; ++item) {
      if (kernel.is_double) {
        kernel.template run<double, Loop>(item);
      } else {
        kernel.template run<float, Loop>(item);
      }
    }
  });
}

}  // namespace

#define TE_DEFINE_ROW_KERNEL(Kernel)          \
  template <>                                 \
  void cpu_kernel<kIsa>(const Kernel& args) { \
    run_items(args);                          \
  }
TE_FOR_EACH_ROW_KERNEL(TE_DEFINE_ROW_KERNEL)

}  // namespace torch_ext
