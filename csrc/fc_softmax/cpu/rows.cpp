// Runs the row kernels on the CPU's threads.
#include "cpu/parallel.h"
#include "fc_softmax/loss/kernels.h"
#include "fc_softmax/queries/kernels.h"
#include "fc_softmax/sampling/kernels.h"

namespace torch_ext {
namespace {

template <class A, class Kernel>
void run_items(const Kernel& kernel) {
  constexpr int64_t kWorkPerItem = 512;  // a few exponentials and logarithms
  cpu::parallel_for(kernel.items, kernel.items * kWorkPerItem, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) kernel.template run<A, void>(item);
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

}  // namespace torch_ext
