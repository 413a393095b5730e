// Forward and backward for any index, tile by tile. A sparse tile visits only the slots that its
// items name, apart from one plain copy.
#pragma once

#include "scatter/cpu/reduce.h"

namespace torch_ext::scattering {
namespace {

// Copies only the slots that the tile's items name.
void copy_named(const Tile& tile, const View& from, const View& to) {
  AnyBuffer index, gathered, converted;
  Chunks(all_items(tile)).in_order([&](const Box& chunk) {
    const Items items(tile, chunk, index);
    const Box whole{0, 0, 0, chunk.outers, chunk.middles, chunk.inners};
    const View values = contiguous(gathered.data(), from.dtype, chunk);
    gather(items, from, values);
    merge_items(Mode::Replace, items, to, read_as(to.dtype, values, whole, converted));
  });
}

// Sets the slots that the tile's items name to the mode's identity.
void reset_named(const Tile& tile, Mode mode, const View& slots) {
  AnyBuffer index, buffer;
  const Chunks chunks(all_items(tile));
  const View values = contiguous(buffer.data(), slots.dtype, chunks[0]);
  copy_chunk(identities(mode, slots.dtype), values, chunks[0]);
  chunks.in_order([&](const Box& chunk) {
    merge_items(Mode::Replace, Items(tile, chunk, index), slots, values);
  });
}

// Whether a tile updates its slots in the tensor itself. A narrow tile had better use a contiguous
// copy, since its rows may all fall into the same few sets of the cache.
bool works_in_place(const Tile& tile, const View& view, bool sparse) {
  return view.data != nullptr &&
         (sparse || (is_contiguous(view, all_slots(tile)) && !tile.risks_false_sharing));
}

// Divides a mean, puts the input back where no item came, and writes the output.
void finish_tile(const Tile& tile, const Tally& tally) {
  Chunks(all_slots(tile)).in_parallel([&](const Box& chunk) {
    const int64_t size = chunk.size();
    const View merged = from_corner(tally.values, chunk);
    const Count* counts = in_place<Count>(tally.counts, chunk);
    const bool include_self = tile.include_self;
    AnyBuffer buffer;
    const void* kept = include_self ? merged.data : buffer.data();
    if (!include_self) {
      copy_chunk(from_corner(tile.input, chunk), contiguous(kept, merged.dtype, chunk), chunk);
    }
    const auto finish_as = [&]<class T>(T, auto mode) {
      T* values = static_cast<T*>(merged.data);
      for (int64_t k = 0; k < size; ++k) {
        values[k] =
            finish(mode, include_self, static_cast<const T*>(kept)[k], values[k], counts[k]);
      }
    };
    if (tile.mode == Mode::Mean) {
      dispatch_computed<true>(merged.dtype,
                              [&](auto zero) { finish_as(zero, Constant<Mode::Mean>{}); });
    } else {
      dispatch_bits(merged.dtype, [&](auto zero) { finish_as(zero, Constant<Mode::Sum>{}); });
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
  const ScalarType dtype = merged_dtype(tile.mode, tile.output.dtype);
  const bool sparse = forward_is_sparse(tile);
  // Without include_self, a pass over the items resets the slots that they name, on one thread. If
  // there are counts, all slots are reset instead, and finish_tile() puts the unnamed ones back.
  const bool drops_input = !tile.include_self && tile.mode != Mode::Replace;
  const bool counted = tile.mode == Mode::Mean || (drops_input && tile.splits > 1);
  const bool drops_all = drops_input && counted;
  const bool in_output = dtype == tile.output.dtype && works_in_place(tile, tile.output, sparse);
  const Tally tally{in_output ? tile.output : tile.values(dtype), counted ? tile.counts() : View{}};

  if (drops_all) {
    copy_slots(tile, identities(tile.mode, dtype), tally.values);
  } else {
    copy_slots(tile, tile.input, sparse ? tile.output : tally.values);
    if (drops_input) {
      reset_named(tile, tile.mode, tally.values);
    } else if (sparse && !in_output) {
      copy_named(tile, tile.output, tally.values);
    }
  }
  if (counted) copy_slots(tile, identities(Mode::Sum, kDtype<Count>), tally.counts);

  reduce_tile(tile, tally, [&](const Items& items, AnyBuffer& buffer, Buffer<Count>&) {
    return Tally{read_as(dtype, tile.src, items.box, buffer), ones(items.box)};
  });

  if (counted) return finish_tile(tile, tally);
  if (sparse && !in_output) return copy_named(tile, tally.values, tile.output);
  copy_slots(tile, tally.values, tile.output);
}

// Backward of a sum or a replace: each item gathers its slot's gradient. In a replace, the last
// item of a slot also clears it, for the earlier ones and for the input.
void move_gradients(const Tile& tile) {
  const auto& [grad, grad_input, grad_src] = tile.gradients;
  const Chunks chunks(all_items(tile));
  const bool clears = tile.mode == Mode::Replace && grad_src.data != nullptr;
  View slots = grad_input.data != nullptr || clears ? grad_input : grad;
  if (!works_in_place(tile, slots, is_sparse(tile))) slots = tile.values(grad.dtype);
  if (clears && grad_input.data == nullptr && is_sparse(tile)) {
    copy_named(tile, grad, slots);
  } else {
    copy_slots(tile, grad, slots);
  }

  const auto move = [&](const Box& chunk) {
    AnyBuffer index;
    (clears ? gather_and_clear : gather)(Items(tile, chunk, index), slots,
                                         from_corner(grad_src, chunk));
  };
  if (clears) {
    for (int64_t number = chunks.count() - 1; number >= 0; --number) move(chunks[number]);
  } else if (grad_src.data != nullptr) {
    chunks.in_parallel(move);
  }
  if (grad_input.data == nullptr) return;
  if (!clears) reset_named(tile, Mode::Sum, slots);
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

  const Tally reduced{mode == Mode::Prod ? tally.values : View{}, tally.counts};
  reduce_tile(
      tile, reduced, [&](const Items& items, AnyBuffer& value_buffer, Buffer<Count>& counts) {
        if (!gradient_needs_values(mode)) return Tally{{}, ones(items.box)};
        A* values = reinterpret_cast<A*>(value_buffer.data());
        const Tally terms{contiguous(values, items.box), contiguous(counts.data(), items.box)};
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

// Backward of a mean, product, max or min: first each slot's share, then each item's gradient.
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
    A* grad = destination(tile.gradients.src, chunk, buffer);
    gather(items, shares.values, contiguous(grad, chunk));
    if (mode == Mode::Prod) gather(items, shares.counts, contiguous(count.data(), chunk));
    if (is_extreme(mode)) gather(items, outputs, contiguous(output.data(), chunk));
    if (gradient_needs_values(mode)) {
      const A* src = read(tile.src, chunk, src_buffer);
      value_gradients(mode, grad, src, output.data(), count.data(), chunk.size(), grad);
    }
    write(tile.gradients.src, chunk, grad);
  });
}

}  // namespace
}  // namespace torch_ext::scattering
