// An index that is expanded along the inner dimension moves whole rows. Here are the cases that
// treat all elements of a row alike: a replace, and the gradients of a replace, a sum and a mean.
// Threads take rows of the result.
#pragma once

#include "scatter/cpu/items.h"

namespace torch_ext::scattering {
namespace {

// For each row of src, the row of output that it goes to, counted through all outers. The array can
// be read kRowsAhead past its end.
const int64_t* locate_rows(const Problem& problem, Allocate allocate) {
  const int64_t sources = problem.outers * problem.positions;
  auto* targets = allocate_array<int64_t>(allocate, sources + kRowsAhead);
  const Chunks chunks({0, 0, 0, problem.outers, problem.positions, 1});
  chunks.in_parallel([&](const Box& items) {
    Buffer<int64_t> buffer;
    const int64_t* index = read(problem.index, items, buffer);
    int64_t* __restrict target = targets + items.outer * problem.positions + items.middle;
    const uint64_t slots = problem.slots;
    const int64_t size = items.middles;
    for (int64_t outer = items.outer; outer < items.outer + items.outers; ++outer) {
      for (int64_t k = 0; k < size; ++k) *target++ = outer * slots + checked_slot(*index++, slots);
    }
  });
  std::fill_n(targets + sources, kRowsAhead, targets[sources - 1]);
  return targets;
}

// Calls body(row, run) for rows [begin, end) of a tensor with `middles` rows to an outer. A run is
// a chunk of the row.
template <class Body>
TE_HOST_DEVICE void for_rows(const Problem& problem, int64_t middles, int64_t begin, int64_t end,
                             const Body& body) {
  int64_t outer = begin / middles;
  for (int64_t row = begin; row < end; ++row) {
    if (row == (outer + 1) * middles) ++outer;
    for (int64_t inner = 0; inner < problem.inners; inner += kChunk) {
      body(row,
           RowChunk{outer, row - outer * middles, inner, std::min(kChunk, problem.inners - inner)});
    }
  }
}

TE_HOST_DEVICE RowChunk at_middle(RowChunk run, int64_t middle) {
  run.middle = middle;
  return run;
}

TE_HOST_DEVICE void prefetch_run(const View& view, const RowChunk& run) {
  prefetch(address(view, run), std::min(run.inners * element_bytes(view), kBytesAhead));
}

// Between tensors of one dtype.
TE_HOST_DEVICE void copy_run(const View& view, const RowChunk& from, const View& result,
                             const RowChunk& to) {
  if (view.inner_stride != 1)
    return copy_chunk(from_corner(view, from), from_corner(result, to), to);
  if (view.data == result.data) return;
  std::memcpy(address(result, to), address(view, from), to.inners * element_bytes(view));
}

// Calls body(row, run) for all rows of a tensor with `middles` rows to an outer, in parallel. Each
// thread has a copy of the body, whose captured values then stay in registers across its stores.
template <class Body>
void for_all_rows(const Problem& problem, int64_t middles, const Body& body) {
  const auto visit = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for_rows(Problem(problem), middles, begin, end, Body(body));
  };
  const int64_t rows = problem.outers * middles;
  cpu::parallel_for(rows, rows * problem.inners * kWorkPerElement, visit);
}

// For each row of output: in a replace, one more than the last position that names it, and else the
// number of its values. The array can be read kRowsAhead past its end.
const Count* count_rows(const Problem& problem, const int64_t* targets, Allocate allocate) {
  const int64_t size = problem.outers * problem.slots + kRowsAhead;
  auto* counts = allocate_array<Count>(allocate, size);
  std::fill_n(counts, size, problem.include_self ? 1 : 0);
  const bool replace = problem.mode == Mode::Replace;
  for (int64_t outer = 0; outer < problem.outers; ++outer) {
    for (int64_t position = 0; position < problem.positions; ++position, ++targets) {
      counts[*targets] = (replace ? position : counts[*targets]) + 1;
    }
  }
  return counts;
}

void replace_rows(const Problem& problem, Allocate allocate) {
  const Count* last_positions = count_rows(problem, locate_rows(problem, allocate), allocate);
  for_all_rows(problem, problem.slots, [=](int64_t row, const RowChunk& run) {
    if (const Count later = last_positions[row + kRowsAhead]) {
      prefetch_run(problem.src, at_middle(run, later - 1));
    }
    const Count last = last_positions[row];
    copy_run(last == 0 ? problem.input : problem.src, last == 0 ? run : at_middle(run, last - 1),
             problem.output, run);
  });
}

// Writes a run of `result`: that of `grad` divided by `divisor`, or zeros if that is 0.
template <class A>
TE_HOST_DEVICE void write_share(const View& grad, const RowChunk& from, Count divisor,
                                const View& result, const RowChunk& to) {
  if (divisor == 1) return copy_run(grad, from, result, to);
  if (divisor == 0) {
    std::memset(address(result, to), 0, to.inners * element_bytes(result));
    return;
  }
  Buffer<A> grad_buffer, buffer;
  A* __restrict shares = destination(result, to, buffer);
  const A* values = read(grad, from, grad_buffer);
  for (int64_t k = 0; k < to.inners; ++k) shares[k] = mean(values[k], divisor);
  write(result, to, shares);
}

template <class A>
void backward_rows(const Backward& args) {
  const Problem& problem = args.problem;
  const Gradients& gradients = args.gradients;
  const int64_t* all_targets = locate_rows(problem, args.allocate);
  const bool counted = backward_needs_counts(problem, gradients);
  const Count* counts = counted ? count_rows(problem, all_targets, args.allocate) : nullptr;
  if (gradients.input.data != nullptr) {
    for_all_rows(problem, problem.slots, [=](int64_t row, const RowChunk& run) {
      const Count divisor = problem.include_self ? counts[row] : counts[row] == 0;
      write_share<A>(gradients.output, run, divisor, gradients.input, run);
    });
  }
  if (gradients.src.data == nullptr) return;
  for_all_rows(problem, problem.positions, [=](int64_t source, const RowChunk& run) {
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
    write_share<A>(gradients.output, slots(0), divisor(0), gradients.src, run);
  });
}

}  // namespace
}  // namespace torch_ext::scattering
