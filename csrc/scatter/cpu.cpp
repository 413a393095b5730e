#include "scatter/cpu_rows.h"
#include "scatter/cpu_tiles.h"

namespace torch_ext {

using namespace scattering;

namespace {

bool goes_by_rows(const Problem& problem) {
  return problem.moves_rows() && problem.inners >= kNarrowestRow;
}

}  // namespace

template <>
void cpu_kernel<kIsa>(const Forward& args) {
  dispatch_computed<true>(args.problem.output.dtype, [&]<class A>(A) {
    if (goes_by_rows(args.problem)) return forward_rows<A>(args);
    for_each_tile<A>(args.problem, args.allocate, forward_tile<A>);
  });
}

template <>
void cpu_kernel<kIsa>(const Backward& args) {
  dispatch_computed<false>(args.gradients.output.dtype, [&]<class A>(A) {
    if (goes_by_rows(args.problem)) return backward_rows<A>(args);
    for_each_tile<A>(args.problem, args.allocate, [&](const Tile& tile, TileMemory<A>& memory) {
      backward_tile(tile, args.gradients, memory);
    });
  });
}

}  // namespace torch_ext
