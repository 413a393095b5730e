#include "fc_softmax/cpu/host/onednn.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>

#include "core/dispatcher.h"
#include "core/launch.h"

namespace torch_ext::fc_softmax {

void multiply_bfloat16(const GemmShape& shape, const float* a, const float* b, float* c) {
  at::native::cpublas::brgemm(shape.m, shape.n, 2 * shape.k, 2 * shape.a_stride, shape.b_stride,
                              shape.c_stride, shape.accumulate,
                              reinterpret_cast<const c10::BFloat16*>(a),
                              reinterpret_cast<const c10::BFloat16*>(b), c, /*is_vnni=*/true);
}

void release_amx() {
  at::native::cpublas::brgemm_release();
}

bool has_bfloat16_gemm() {
#ifdef __x86_64__
  static const bool supported = cpu_isa() == Isa::AVX512 && __builtin_cpu_supports("avx512bf16") &&
                                at::hasMKLDNN() &&
                                find_op<bool()>("mkldnn::_is_mkldnn_bf16_supported").call();
  return supported && at::globalContext().userEnabledMkldnn();
#else
  return false;
#endif
}

}  // namespace torch_ext::fc_softmax
