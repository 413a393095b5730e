// The CPU's sweeps, for one instruction set.

#include "fc_softmax/cpu/backward.h"
#include "fc_softmax/cpu/forward.h"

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

}  // namespace

template <>
void cpu_kernel<kIsa>(const fc_softmax::CpuForward& args) {
  dispatch_gemm(args.gemm_dtype, [&]<class Gemm>(Gemm) { fc_softmax::sweep_forward<Gemm>(args); });
}

template <>
void cpu_kernel<kIsa>(const fc_softmax::CpuBackward& args) {
  dispatch_gemm(args.gemm_dtype, [&]<class Gemm>(Gemm) { fc_softmax::sweep_backward<Gemm>(args); });
}

}  // namespace torch_ext
