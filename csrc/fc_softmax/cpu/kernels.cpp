// The CPU's sweeps, for one instruction set.
#include "fc_softmax/cpu/backward.h"
#include "fc_softmax/cpu/forward.h"

namespace torch_ext {
namespace {

// Calls body(Products{}).
template <class Body>
void dispatch_products(const fc_softmax::TileSweep& sweep, const Body& body) {
  using fc_softmax::PlainProducts;
  if (sweep.product_dtype == ScalarType::Double) return body(PlainProducts<double>{});
#ifdef CPU_CAPABILITY_AVX512
  if (sweep.product_dtype == ScalarType::BFloat16) return body(fc_softmax::Bfloat16Products{});
#endif
  body(PlainProducts<float>{});
}

}  // namespace

template <>
void cpu_kernel<kIsa>(const fc_softmax::TileForward& args) {
  dispatch_products(args,
                    [&]<class Products>(Products) { fc_softmax::sweep_forward<Products>(args); });
}

template <>
void cpu_kernel<kIsa>(const fc_softmax::TileBackward& args) {
  dispatch_products(args,
                    [&]<class Products>(Products) { fc_softmax::sweep_backward<Products>(args); });
}

}  // namespace torch_ext
