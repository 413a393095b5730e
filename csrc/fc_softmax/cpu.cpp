// The CPU's sweeps, for one instruction set.
#include "fc_softmax/cpu_backward.h"
#include "fc_softmax/cpu_forward.h"

namespace torch_ext {

template <>
void cpu_kernel<kIsa>(const fc_softmax::TileForward& args) {
  fc_softmax::dispatch_products(
      args, [&]<class Products>(Products) { fc_softmax::sweep_forward<Products>(args); });
}

template <>
void cpu_kernel<kIsa>(const fc_softmax::TileBackward& args) {
  fc_softmax::dispatch_products(
      args, [&]<class Products>(Products) { fc_softmax::sweep_backward<Products>(args); });
}

}  // namespace torch_ext
