// Forward and backward for any index, tile by tile.
#pragma once

#include "scatter/cpu/winners.h"

namespace torch_ext::scattering {
namespace {

// Copies only the slots that the tile's items name.
void copy_named(const Tile& tile, const View& from, const View& to) {
  AnyBuffer index, gathered, converted;
  Chunks(all_items(tile)).in_order([&](const Box& chunk) {
    const Items items(tile, chunk, index);
    const Box whole{0, 0, 0, chunk.outers, chunk.middles, chunk.inners};
    const View values = packed(gathered.data(), from.dtype, chunk);
    gather(items, from, values);
    merge_items(Mode::Replace, items, to, read_as(to.dtype, values, whole, converted));
  });
}

// Sets the slots that the tile's items name to what a merge starts from.
void reset_named(const Tile& tile, Mode mode, const View& slots) {
  AnyBuffer index, buffer;
  const Chunks chunks(all_items(tile));
  const View values = packed(buffer.data(), slots.dtype, chunks[0]);
  copy_chunk(Constant(mode, slots.dtype).view(), values, chunks[0]);
  chunks.in_order([&](const Box& chunk) {
    merge_items(Mode::Replace, Items(tile, chunk, index), slots, values);
  });
}

// The rows of a narrow tile may all fall into the same few sets of the cache.
bool works_in_place(const Tile& tile, const View& view, bool sparse) {
  return view.data != nullptr && (sparse || (is_packed(view, all_slots(tile)) && !tile.is_crowded));
}

// Copies a whole tensor into its result, and goes on from there, where that beats copying it tile
// by tile: if it is transposed, or the caller finds that few slots will be touched again.
void copy_ahead(const Problem& problem, bool sparse, View& tensor, const View& result) {
  const int64_t stride = problem.inners > 1 ? tensor.inner_stride : tensor.middle_stride;
  if (result.data == nullptr || (stride <= 1 && !sparse)) return;
  copy_slots(problem, tensor, result);
  tensor = result;
}

void finish_tile(const Tile& tile, const Tally& tally) {
  Chunks(all_slots(tile)).in_parallel([&](const Box& chunk) {
    const int64_t size = chunk.size();
    const View merged = from_corner(tally.values, chunk);
    const Count* counts = in_place<Count>(tally.counts, chunk);
    const bool include_self = tile.include_self;
    AnyBuffer buffer;
    const void* kept = include_self ? merged.data : buffer.data();
    if (!include_self) {
      copy_chunk(from_corner(tile.input, chunk), packed(kept, merged.dtype, chunk), chunk);
    }
    const auto finish_as = [&]<class T>(T, auto mode) {
      T* values = static_cast<T*>(merged.data);
      for (int64_t k = 0; k < size; ++k) {
        values[k] =
            finish(mode, include_self, static_cast<const T*>(kept)[k], values[k], counts[k]);
      }
    };
    if (tile.mode == Mode::Mean) {
      dispatch_computed<true>(merged.dtype, [&](auto zero) { finish_as(zero, kMode<Mode::Mean>); });
    } else {
      dispatch_bits(merged.dtype, [&](auto zero) { finish_as(zero, kMode<Mode::Sum>); });
    }
    if (tally.values.data != tile.output.data) {
      copy_chunk(merged, from_corner(tile.output, chunk), chunk);
    }
  });
}

bool forward_is_sparse(const Problem& problem) {
  return problem.mode != Mode::Mean && is_sparse(problem);
}

void forward_tile(const Tile& tile) {
  if (tile.mode == Mode::Replace && tile.parts > 1) return replace_by_winners(tile);
  const ScalarType dtype = merged_dtype(tile.mode, tile.output.dtype);
  const bool sparse = forward_is_sparse(tile);
  // The named slots' input is dropped by a pass over the items, which threads cannot share, or
  // else all of it is, and the counts tell where to put it back.
  const bool drops_input = !tile.include_self && tile.mode != Mode::Replace;
  const bool counted = tile.mode == Mode::Mean || (drops_input && tile.parts > 1);
  const bool drops_all = drops_input && counted;
  const bool in_output = dtype == tile.output.dtype && works_in_place(tile, tile.output, sparse) &&
                         !(drops_all && tile.input.data == tile.output.data);
  const Tally tally{in_output ? tile.output : tile.values(dtype), counted ? tile.counts() : View{}};

  if (drops_all) {
    copy_slots(tile, Constant(tile.mode, dtype).view(), tally.values);
  } else {
    copy_slots(tile, tile.input, sparse ? tile.output : tally.values);
    if (drops_input) {
      reset_named(tile, tile.mode, tally.values);
    } else if (sparse && !in_output) {
      copy_named(tile, tile.output, tally.values);
    }
  }
  if (counted) copy_slots(tile, Constant(Mode::Sum, kDtype<Count>).view(), tally.counts);

  fold(tile, tally, [&](const Items& items, AnyBuffer& buffer, Buffer<Count>&) {
    return Tally{read_as(dtype, tile.src, items.box, buffer), ones(items.box)};
  });

  if (counted) return finish_tile(tile, tally);
  if (sparse && !in_output) return copy_named(tile, tally.values, tile.output);
  copy_slots(tile, tally.values, tile.output);
}

void forward_tiles(Problem problem, Allocate allocate) {
  const bool sparse = forward_is_sparse(problem);
  const Tiling tiling(problem, sparse);
  copy_ahead(problem, sparse && tiling.copies_badly(), problem.input, problem.output);
  tiling.for_each({}, allocate, forward_tile);
}

// In a replace or a sum, gradients are only moved. A replace's items take theirs from last to
// first, and the input gets what is left.
void move_gradients(const Tile& tile) {
  const auto& [grad, grad_input, grad_src] = tile.gradients;
  const Chunks chunks(all_items(tile));
  const bool takes = tile.mode == Mode::Replace && grad_src.data != nullptr;
  View slots = grad_input.data != nullptr || takes ? grad_input : grad;
  if (!works_in_place(tile, slots, is_sparse(tile))) slots = tile.values(grad.dtype);
  if (takes && grad_input.data == nullptr && is_sparse(tile)) {
    copy_named(tile, grad, slots);
  } else {
    copy_slots(tile, grad, slots);
  }

  const auto move = [&](const Box& chunk) {
    AnyBuffer index, buffer;
    const View result = from_corner(grad_src, chunk);
    const View values = tile.streams ? packed(buffer.data(), grad.dtype, chunk) : result;
    (takes ? take : gather)(Items(tile, chunk, index), slots, values);
    if (tile.streams) stream_chunk(values, result, chunk);
  };
  if (takes && tile.parts > 1) {
    take_by_winners(tile, slots);
  } else if (takes) {
    for (int64_t number = chunks.count() - 1; number >= 0; --number) move(chunks[number]);
  } else if (grad_src.data != nullptr) {
    chunks.in_parallel(move);
  }
  if (grad_input.data == nullptr) return;
  if (!takes) reset_named(tile, Mode::Sum, slots);
  copy_slots(tile, slots, grad_input);
}

// Leaves slot_share() in tally.values and the counts beside it, and writes the input's gradient.
template <class A>
void share_tile(const Tile& tile, const View& outputs, const Tally& tally) {
  const Mode mode = tile.mode;
  const Chunks slots(all_slots(tile));
  slots.in_parallel([&](const Box& chunk) {
    start_tally(tile, chunk, in_place<A>(outputs, chunk), in_place<A>(tally.values, chunk),
                in_place<Count>(tally.counts, chunk));
  });

  const Tally folded{mode == Mode::Prod ? tally.values : View{}, tally.counts};
  fold(tile, folded, [&](const Items& items, AnyBuffer& value_buffer, Buffer<Count>& counts) {
    if (!gradient_needs_values(mode)) return Tally{{}, ones(items.box)};
    A* values = reinterpret_cast<A*>(value_buffer.data());
    const Tally terms{packed(values, items.box), packed(counts.data(), items.box)};
    if (mode != Mode::Prod) gather(items, outputs, terms.values);
    Buffer<A> buffer;
    const A* src = read(tile.src, items.box, buffer);
    tally_values(mode, src, values, items.box.size(), values, counts.data());
    return terms;
  });

  slots.in_parallel([&](const Box& chunk) {
    share_slots(tile, tile.gradients, chunk, in_place<A>(outputs, chunk),
                in_place<A>(tally.values, chunk), in_place<Count>(tally.counts, chunk));
  });
}

// For a mean, product, max or min.
template <class A>
void share_gradients(const Tile& tile) {
  const Mode mode = tile.mode;
  View outputs = tile.output;
  if (is_extreme(mode) && in_place<A>(outputs, all_slots(tile)) == nullptr) {
    outputs = tile.outputs(kDtype<A>);
    copy_slots(tile, tile.output, outputs);
  }
  const Tally shares{tile.values(kDtype<A>), tile.counts()};
  share_tile<A>(tile, outputs, shares);

  if (tile.gradients.src.data == nullptr) return;
  Chunks(all_items(tile)).in_parallel([&](const Box& chunk) {
    AnyBuffer index;
    Buffer<A> buffer, src_buffer, output;
    Buffer<Count> count;
    const Items items(tile, chunk, index);
    A* grad = destination(tile.gradients.src, chunk, buffer, tile.streams);
    gather(items, shares.values, packed(grad, chunk));
    if (mode == Mode::Prod) gather(items, shares.counts, packed(count.data(), chunk));
    if (is_extreme(mode)) gather(items, outputs, packed(output.data(), chunk));
    if (gradient_needs_values(mode)) {
      const A* src = read(tile.src, chunk, src_buffer);
      value_gradients(mode, grad, src, output.data(), count.data(), chunk.size(), grad);
    }
    write(tile.gradients.src, chunk, grad, tile.streams);
  });
}

bool only_moves_gradients(Mode mode) {
  return mode == Mode::Replace || mode == Mode::Sum;
}

void backward_tiles(const Problem& problem, Gradients gradients, Allocate allocate) {
  if (!only_moves_gradients(problem.mode)) {
    return dispatch_computed<false>(gradients.output.dtype, [&]<class A>(A) {
      Tiling(problem, /*sparse=*/false).for_each(gradients, allocate, share_gradients<A>);
    });
  }
  const Tiling tiling(problem, is_sparse(problem));
  copy_ahead(problem, is_sparse(problem) && tiling.copies_badly(), gradients.output,
             gradients.input);
  tiling.for_each(gradients, allocate, move_gradients);
}

}  // namespace
}  // namespace torch_ext::scattering
