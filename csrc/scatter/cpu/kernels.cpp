// Chooses the method. Tiles (tiles.h) take any index. An expanded index can also move whole rows
// (rows.h, sorted_rows.h), which is faster once rows and items are enough to repay its bookkeeping.
#include "scatter/cpu/sorted_rows.h"
#include "scatter/cpu/tiles.h"

namespace torch_ext {

using namespace scattering;

namespace {

// `rows` is the tensor whose rows would be read out of order.
bool has_rows(const Problem& problem, const View& rows, int64_t narrowest) {
  return problem.moves_rows() && problem.inners >= narrowest && rows.inner_stride <= 1;
}

// Whether rows beat tiles, in a mode where those pass over all slots.
bool beats_dense_tiles(const Problem& problem) {
  return problem.inners >= 32 || problem.slots <= problem.positions;
}

// Whether rows beat tiles, in a mode where those can skip the slots that no item names.
bool beats_sparse_tiles(const Problem& problem, int64_t items_per_slot = 8) {
  return all_items(problem).size() >= 4 * kItemsPerThread &&
         problem.positions * problem.inners >= items_per_slot * problem.slots;
}

// Whether all slots stay in cache, and have so many items that the tile can be split.
bool suits_one_tile(const Problem& problem, int64_t positions_per_slot) {
  return problem.inners <= kWidestSplitTile && problem.slots * problem.inners <= kCachedSlots &&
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

bool only_moves_gradients(Mode mode) {
  return mode == Mode::Replace || mode == Mode::Sum;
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
  if (!forward_goes_by_rows(problem)) {
    return Tiling(problem, forward_is_sparse(problem)).for_each({}, args.allocate, forward_tile);
  }
  // One copy of the whole input beats a copy of each row, if it is transposed or few rows change.
  if (problem.input.inner_stride > 1 || problem.slots > 2 * problem.positions) {
    copy_slots(problem, problem.input, problem.output);
    problem.input = problem.output;
  }
  if (problem.mode == Mode::Replace) return replace_rows(problem, args.allocate);
  const SortedRows rows(problem, args.allocate);
  dispatch_computed<true>(problem.output.dtype, [&]<class A>(A) {
    rows.for_each_segment(/*done=*/problem.input.data == problem.output.data,
                          [&](const Segment& segment) { forward_segment<A>(problem, segment); });
  });
}

template <>
void cpu_kernel<kIsa>(const Backward& args) {
  const Problem& problem = args.problem;
  const Gradients& gradients = args.gradients;
  const bool by_rows = backward_goes_by_rows(problem, gradients.output);
  if (!by_rows && only_moves_gradients(problem.mode)) {
    return Tiling(problem, is_sparse(problem)).for_each(gradients, args.allocate, move_gradients);
  }
  dispatch_computed<false>(gradients.output.dtype, [&]<class A>(A) {
    if (!by_rows) {
      return Tiling(problem, /*sparse=*/false)
          .for_each(gradients, args.allocate, share_gradients<A>);
    }
    if (!gradient_needs_values(problem.mode)) return backward_rows<A>(args);
    const SortedRows rows(problem, args.allocate);
    rows.for_each_segment(/*done=*/gradients.input.data == nullptr, [&](const Segment& segment) {
      backward_segment<A>(problem, gradients, segment);
    });
  });
}

}  // namespace torch_ext
