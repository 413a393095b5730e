// Runs the row kernels on the CPU's threads.
#include "cpu/parallel.h"
#include "fc_softmax/gradient_kernels.h"
#include "fc_softmax/loss/kernels.h"
#include "fc_softmax/queries/kernels.h"
#include "fc_softmax/sampling/kernels.h"

namespace torch_ext {
namespace {

// Stands for a GPU's warp.
struct OneLane {
  static bool is_first() { return true; }

  template <class Term>
  static auto sum(int64_t count, const Term& term) {
    decltype(term(0)) total = 0;
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return total;
  }
};

template <class A, class Kernel>
void run_items(const Kernel& kernel) {
  constexpr int64_t kWorkPerItem = 512;  // a few exponentials and logarithms
  cpu::parallel_for(kernel.items, kernel.items * kWorkPerItem, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) kernel.template run<A, OneLane>(item);
  });
}

}  // namespace

#define TE_DEFINE_ROW_KERNEL(Kernel)                                   \
  template <>                                                          \
  void cpu_kernel<kIsa>(const Kernel& args) {                          \
    args.is_double ? run_items<double>(args) : run_items<float>(args); \
  }
TE_FOR_EACH_LOSS_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_FOR_EACH_QUERY_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_FOR_EACH_SAMPLING_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_DEFINE_ROW_KERNEL(fc_softmax::FindOverflow)

}  // namespace torch_ext
