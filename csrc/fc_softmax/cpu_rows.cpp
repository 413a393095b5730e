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

  // Our own outputs are dense, and a fill reads at most the element that it writes.
  template <class Value>
  static void fill(const Matrix& row, int64_t begin, int64_t end, const Value& value) {
    const auto fill_as = [&]<class T>(T* out) {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) out[i] = value(i);
    };
    using A = decltype(value(0));
    if constexpr (std::is_same_v<A, float>) {
      if (row.dtype == ScalarType::BFloat16) return fill_as(row.row<c10::BFloat16>(0));
      if (row.dtype == ScalarType::Half) return fill_as(row.row<c10::Half>(0));
    }
    fill_as(row.row<A>(0));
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

// With kDense, the input and the weight are dense matrices of T. Saying so in the kernel's own
// copy of its arguments lets the compiler drop their run-time branches, and vectorise.
template <class T, bool kDense, class Kernel>
__attribute__((flatten)) void run_range(Kernel kernel, int64_t begin, int64_t end) {
  if constexpr (kDense) {
    kernel.pairs.input.dtype = kernel.pairs.weight.dtype = c10::CppTypeToScalarType<T>::value;
    kernel.pairs.input.column_stride = kernel.pairs.weight.column_stride = 1;
  }
  for (int64_t item = begin; item < end; ++item) kernel.template run<Accumulator<T>, Loop>(item);
}

template <class Kernel>
void run_items(const Kernel& kernel) {
  auto run = kernel.is_double ? run_range<double, false, Kernel> : run_range<float, false, Kernel>;
  if constexpr (Kernel::kWide) {
    const Matrix& input = kernel.pairs.input;
    const Matrix& weight = kernel.pairs.weight;
    if (input.column_stride == 1 && weight.column_stride == 1 && input.dtype == weight.dtype) {
      if (input.dtype == ScalarType::Float) run = run_range<float, true, Kernel>;
      if (input.dtype == ScalarType::BFloat16) run = run_range<c10::BFloat16, true, Kernel>;
    }
  }
  at::parallel_for(0, kernel.items, Kernel::kWide ? 16 : 1024,
                   [&](int64_t begin, int64_t end) { run(kernel, begin, end); });
}

}  // namespace

#define TE_DEFINE_ROW_KERNEL(Kernel)          \
  template <>                                 \
  void cpu_kernel<kIsa>(const Kernel& args) { \
    run_items(args);                          \
  }
TE_FOR_EACH_ROW_KERNEL(TE_DEFINE_ROW_KERNEL)

}  // namespace torch_ext
