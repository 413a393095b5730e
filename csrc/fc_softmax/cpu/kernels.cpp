// The CPU's kernels, for one instruction set.
#include "fc_softmax/cpu/backward.h"
#include "fc_softmax/cpu/forward.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext {
namespace {

// Calls body(Gemm{}).
template <class Body>
void dispatch_gemm(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Double) return body(fc_softmax::FmaGemm<double>{});
#ifdef CPU_CAPABILITY_AVX512
  if (dtype == ScalarType::BFloat16) return body(fc_softmax::Bfloat16Gemm{});
#endif
  body(fc_softmax::FmaGemm<float>{});
}

template <class A, class Kernel>
void run_items(const Kernel& kernel) {
  constexpr int64_t kWorkPerItem = 512;  // a few exponentials and logarithms
  cpu::parallel_for(kernel.items, kernel.items * kWorkPerItem, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) kernel.template run<A, void>(item);
  });
}

}  // namespace

template <>
void cpu_kernel<kIsa>(const fc_softmax::CpuForward& args) {
  dispatch_gemm(args.gemm_dtype, [&]<class Gemm>(Gemm) { fc_softmax::sweep_forward<Gemm>(args); });
}

template <>
void cpu_kernel<kIsa>(const fc_softmax::CpuBackward& args) {
  dispatch_gemm(args.gemm_dtype, [&]<class Gemm>(Gemm) { fc_softmax::sweep_backward<Gemm>(args); });
}

#define TE_DEFINE_ROW_KERNEL(Kernel)                                   \
  template <>                                                          \
  void cpu_kernel<kIsa>(const Kernel& args) {                          \
    args.is_double ? run_items<double>(args) : run_items<float>(args); \
  }
TE_FOR_EACH_ROW_KERNEL(TE_DEFINE_ROW_KERNEL)

}  // namespace torch_ext
