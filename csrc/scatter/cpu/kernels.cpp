#include "scatter/cpu/sorted_rows.h"
#include "scatter/cpu/tiles.h"

namespace torch_ext {

using namespace scattering;

namespace {

// An expanded index can go by rows or by tiles. Rows cost something for each call, row and slot.

// `rows` is the tensor that would be read out of order.
bool has_rows(const Problem& problem, const View& rows, int64_t narrowest) {
  return problem.moves_rows() && problem.inners >= narrowest && rows.inner_stride <= 1;
}

// Against tiles that pass over all slots anyway.
bool beats_dense_tiles(const Problem& problem) {
  return problem.inners >= 32 || problem.slots <= problem.positions;
}

// Against tiles that can leave alone the slots that no item names.
bool beats_sparse_tiles(const Problem& problem, int64_t items_per_slot = 8) {
  return all_items(problem).size() >= 4 * kGrain &&
         problem.positions * problem.inners >= items_per_slot * problem.slots;
}

// Whether all slots stay in cache, and have so many items that threads can share them in parts.
bool suits_one_tile(const Problem& problem, int64_t positions_per_slot) {
  return problem.inners <= kWidestParts && problem.slots * problem.inners <= kCachedSlots &&
         problem.positions >= positions_per_slot * problem.slots;
}

bool forward_goes_by_rows(const Problem& problem) {
  const Mode mode = problem.mode;
  if (!has_rows(problem, problem.src, mode == Mode::Replace ? 4 : 8)) return false;
  if (mode == Mode::Replace) return beats_sparse_tiles(problem);
  if (mode == Mode::Mean) return beats_dense_tiles(problem);
  if (suits_one_tile(problem, 16)) return false;
  // Tiles need an array over all slots to merge in a wider dtype.
  const bool widens = merged_dtype(mode, problem.output.dtype) != problem.output.dtype;
  return beats_sparse_tiles(problem, widens && problem.inners >= 32 ? 2 : 8);
}

bool backward_goes_by_rows(const Problem& problem, const View& grad) {
  if (problem.mode == Mode::Sum && problem.inners >= 8 && suits_one_tile(problem, 4)) return false;
  if (only_moves_gradients(problem.mode)) {
    return has_rows(problem, grad, 4) && beats_sparse_tiles(problem);
  }
  const View& rows = gradient_needs_values(problem.mode) ? problem.src : grad;
  return has_rows(problem, rows, 8) && beats_dense_tiles(problem);
}

}  // namespace

template <>
void cpu_kernel<kIsa>(const Forward& args) {
  Problem problem = args.problem;
  if (!forward_goes_by_rows(problem)) return forward_tiles(problem, args.allocate);
  copy_ahead(problem, problem.slots > 2 * problem.positions, problem.input, problem.output);
  if (problem.mode == Mode::Replace) return replace_rows(problem, args.allocate);
  dispatch_computed<true>(problem.output.dtype,
                          [&]<class A>(A) { forward_sorted_rows<A>(problem, args.allocate); });
}

template <>
void cpu_kernel<kIsa>(const Backward& args) {
  if (!backward_goes_by_rows(args.problem, args.gradients.output)) {
    return backward_tiles(args.problem, args.gradients, args.allocate);
  }
  dispatch_computed<false>(args.gradients.output.dtype, [&]<class A>(A) {
    gradient_needs_values(args.problem.mode) ? backward_sorted_rows<A>(args)
                                             : backward_rows<A>(args);
  });
}

template <>
void cpu_kernel<kIsa>(const Packing& args) {
  cpu::Box axes;
  for (int64_t dim = std::ssize(args.sizes) - 1, stride = 1; dim >= 0; --dim) {
    axes.add({args.sizes[dim], stride, args.strides[dim]});
    stride *= args.sizes[dim];
  }
  copy_in_parallel(axes, element_bytes(args.dtype), args.from, args.to);
}

}  // namespace torch_ext
