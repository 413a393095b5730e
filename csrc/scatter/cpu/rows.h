// An index that is expanded along the inner dimension moves whole rows. Here are the cases that
// treat all elements of a row alike: a replace, and the gradients of a sum and a mean.
#pragma once

#include "scatter/cpu/items.h"

namespace torch_ext::scattering {
namespace {

// How many rows ahead of their use rows are fetched, and how much of each.
constexpr int64_t kRowsAhead = 16;
constexpr int64_t kBytesAhead = 512;

// Finds, for each row of src, the row of output that it goes to, counted through all outers.
void locate_rows(const Problem& problem, int64_t* targets) {
  const Chunks chunks({0, 0, 0, problem.outers, problem.positions, 1});
  chunks.in_parallel([&](const Box& items) {
    Buffer<int64_t> buffer;
    const int64_t* index = read(problem.index, items, buffer);
    int64_t* __restrict target = targets + items.outer * problem.positions + items.middle;
    const uint64_t slots = problem.slots;
    const int64_t size = items.middles;
    for (int64_t outer = items.outer; outer < items.outer + items.outers; ++outer) {
      uint64_t outside = 0;  // in its top bit, so that the loop vectorises
      for (int64_t k = 0; k < size; ++k) {
        const uint64_t slot = slot_of(index[k], slots);
        outside |= slot | (slots - 1 - slot);
        target[k] = static_cast<int64_t>(outer * slots + slot);
      }
      for (int64_t k = 0; outside >> 63 != 0 && k < size; ++k) checked_slot(index[k], slots);
      index += size, target += size;
    }
  });
}

// Calls body(a part of the row that fits a Buffer) for one row.
template <class Body>
TE_HOST_DEVICE void for_each_run(const Problem& problem, int64_t outer, int64_t middle,
                                 const Body& body) {
  for (int64_t inner = 0; inner < problem.inners; inner += kChunk) {
    body(RowPart{outer, middle, inner, std::min(kChunk, problem.inners - inner)});
  }
}

// Calls body(row, run) for rows [begin, end) of a tensor with `middles` rows to an outer.
template <class Body>
TE_HOST_DEVICE void for_rows(const Problem& problem, int64_t middles, int64_t begin, int64_t end,
                             const Body& body) {
  int64_t outer = begin / middles;
  for (int64_t row = begin; row < end; ++row) {
    if (row == (outer + 1) * middles) ++outer;
    for_each_run(problem, outer, row - outer * middles,
                 [&](const RowPart& run) { body(row, run); });
  }
}

TE_HOST_DEVICE RowPart at_middle(RowPart run, int64_t middle) {
  run.middle = middle;
  return run;
}

TE_HOST_DEVICE void prefetch_run(const View& view, const RowPart& run) {
  prefetch(address(view, run), std::min(run.inners * element_bytes(view), kBytesAhead));
}

// Between tensors of one dtype.
TE_HOST_DEVICE void copy_run(const View& view, const RowPart& from, const View& result,
                             const RowPart& to, bool streams = false) {
  if (view.inner_stride != 1)
    return copy_chunk(from_corner(view, from), from_corner(result, to), to);
  if (view.data == result.data) return;
  store_bytes(address(view, from), to.inners * element_bytes(view), address(result, to), streams);
}

// Calls body(row, run) for all rows of a tensor with `middles` rows to an outer, in parallel. Each
// thread has a copy of the body, whose captured values then stay in registers across its stores.
template <class Body>
void for_all_rows(const Problem& problem, int64_t middles, const Body& body) {
  const auto visit = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for_rows(Problem(problem), middles, begin, end, Body(body));
  };
  parallel(problem.outers * middles, ceil_div(4 * kGrain, problem.inners), visit);
}

// Where each row of src goes, and a Count for each row of output.
class RowTargets {
 public:
  RowTargets(const Problem& problem, Allocate allocate, bool counted)
      : target_memory_(allocate, problem.outers * problem.positions + kRowsAhead),
        count_memory_(allocate, problem.outers * problem.slots + kRowsAhead),
        targets(target_memory_.get()),
        counts(counted ? count_memory_.get() : nullptr) {
    const int64_t sources = problem.outers * problem.positions;
    locate_rows(problem, targets);
    std::fill_n(targets + sources, kRowsAhead, targets[sources - 1]);
    if (!counted) return;
    std::fill_n(counts, problem.outers * problem.slots + kRowsAhead, problem.include_self ? 1 : 0);
    const bool replace = problem.mode == Mode::Replace;
    const int64_t* target = targets;
    for (int64_t outer = 0; outer < problem.outers; ++outer) {
      for (int64_t position = 0; position < problem.positions; ++position, ++target) {
        counts[*target] = (replace ? position : counts[*target]) + 1;
      }
    }
  }

 private:
  Scratch<int64_t> target_memory_;
  Scratch<Count> count_memory_;

 public:
  // Both can be read kRowsAhead past their ends.
  int64_t* const targets;
  Count* const counts;
};

void replace_rows(const Problem& problem, Allocate allocate) {
  const RowTargets rows(problem, allocate, /*counted=*/true);
  const Count* winners = rows.counts;
  const bool streams = outgrows_cache(problem.output, all_slots(problem));
  for_all_rows(problem, problem.slots, [=](int64_t row, const RowPart& run) {
    if (const Count later = winners[row + kRowsAhead]) {
      prefetch_run(problem.src, at_middle(run, later - 1));
    }
    const Count last = winners[row];
    copy_run(last == 0 ? problem.input : problem.src, last == 0 ? run : at_middle(run, last - 1),
             problem.output, run, streams);
  });
}

// Writes a run of `result`: that of `grad` divided by `divisor`, or zeros if that is 0.
template <class A>
TE_HOST_DEVICE void write_share(const View& grad, const RowPart& from, Count divisor,
                                const View& result, const RowPart& to, bool streams) {
  static constexpr AnyBuffer kZeros{};
  if (divisor == 1) return copy_run(grad, from, result, to, streams);
  if (divisor == 0) {
    return store_bytes(kZeros.data(), to.inners * element_bytes(result), address(result, to),
                       streams);
  }
  Buffer<A> grad_buffer, buffer;
  A* __restrict shares = destination(result, to, buffer, streams);
  const A* values = read(grad, from, grad_buffer);
  for (int64_t k = 0; k < to.inners; ++k) shares[k] = mean(values[k], divisor);
  write(result, to, shares, streams);
}

template <class A>
void backward_rows(const Backward& args) {
  const Problem& problem = args.problem;
  const Gradients& gradients = args.gradients;
  const RowTargets rows(problem, args.allocate, backward_needs_counts(problem, gradients));
  const Count* counts = rows.counts;
  const int64_t* all_targets = rows.targets;
  if (gradients.input.data != nullptr) {
    const bool streams = outgrows_cache(gradients.input, all_slots(problem));
    for_all_rows(problem, problem.slots, [=](int64_t row, const RowPart& run) {
      const Count divisor = problem.include_self ? counts[row] : counts[row] == 0;
      write_share<A>(gradients.output, run, divisor, gradients.input, run, streams);
    });
  }
  if (gradients.src.data == nullptr) return;
  const bool streams = outgrows_cache(gradients.src, all_items(problem));
  for_all_rows(problem, problem.positions, [=](int64_t source, const RowPart& run) {
    const int64_t* targets = all_targets + source;
    const auto divisor = [&](int64_t ahead) -> Count {
      if (problem.mode == Mode::Sum) return 1;
      const Count count = counts[targets[ahead]];
      return problem.mode == Mode::Mean ? count : count == run.middle + ahead + 1;
    };
    const auto slots = [&](int64_t ahead) {
      return at_middle(run, targets[ahead] - run.outer * problem.slots);
    };
    if (divisor(kRowsAhead) != 0) prefetch_run(gradients.output, slots(kRowsAhead));
    write_share<A>(gradients.output, slots(0), divisor(0), gradients.src, run, streams);
  });
}

}  // namespace
}  // namespace torch_ext::scattering
