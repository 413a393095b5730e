// Runs the row kernels on the CPU's threads.
#include <ATen/Parallel.h>

#include "fc_softmax/row_kernels.h"

namespace torch_ext {
namespace {

template <class A, class Kernel>
void run_items(const Kernel& kernel) {
  at::parallel_for(0, kernel.items, 512, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) kernel.template run<A, void>(item);
  });
}

}  // namespace

#define TE_DEFINE_ROW_KERNEL(Kernel)                                   \
  template <>                                                          \
  void cpu_kernel<kIsa>(const Kernel& args) {                          \
    args.is_double ? run_items<double>(args) : run_items<float>(args); \
  }
TE_FOR_EACH_ROW_KERNEL(TE_DEFINE_ROW_KERNEL)

}  // namespace torch_ext
