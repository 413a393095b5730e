// Reduces whole rows. They are sorted by slot, so that each row of a result is computed in cache
// and written once. Threads take ranges of slots that hold equal amounts of work.
#pragma once

#include <numeric>

#include "scatter/cpu/elementwise.h"
#include "scatter/cpu/rows.h"

namespace torch_ext::scattering {
namespace {

// A run of a row of slots, and the positions of the rows of src that go there, in order.
struct Segment {
  RowChunk slots;
  const Count* begin;
  const Count* end;

  int64_t length() const { return end - begin; }

  // Calls body(the run's values in src, its box) for each row.
  template <class A, class Body>
  TE_HOST_DEVICE void for_sources(const View& src, const Body& body) const {
    Buffer<A> buffer;
    const RowChunk first = at_middle(slots, 0);
    const auto* rows = static_cast<const char*>(address(src, first));
    const int64_t step = src.middle_stride * element_bytes(src);
    const int64_t fetched = std::min(first.inners * element_bytes(src), kBytesAhead);
    const bool direct = in_place<A>(src, first) != nullptr;
    for (const Count* position = begin; position < end; ++position) {
      prefetch(rows + position[kRowsAhead] * step, fetched);
      const RowChunk run = at_middle(first, *position);
      body(direct ? reinterpret_cast<const A*>(rows + *position * step) : read(src, run, buffer),
           run);
    }
  }
};

class SortedRows {
 public:
  SortedRows(const Problem& problem, Allocate allocate)
      : problem_(problem),
        rows_(problem.outers * problem.slots),
        sources_(problem.outers * problem.positions),
        starts_(allocate_array<int64_t>(allocate, rows_ + 2)),
        positions_(allocate_array<Count>(allocate, sources_ + kRowsAhead)) {
    const int64_t* targets = locate_rows(problem, allocate);

    // A counting sort. Filling moves each row's start, stored one place late, to the next row's.
    int64_t* starts = starts_;
    std::fill_n(starts, rows_ + 2, 0);
    for (const int64_t* target = targets; target < targets + sources_; ++target) {
      ++starts[*target + 2];
    }
    std::partial_sum(starts, starts + rows_ + 2, starts);
    const Count positions = problem.positions;
    for (int64_t outer = 0; outer < problem.outers; ++outer) {
      for (Count position = 0; position < positions; ++position) {
        positions_[starts[*targets++ + 1]++] = position;
      }
    }
    std::fill_n(positions_ + sources_, kRowsAhead, 0);
  }

  // With `done`, the rows that no item names have their result already, and are left out.
  template <class Body>
  void for_each_segment(bool done, const Body& body) const {
    const auto visit = [&](int64_t row, const RowChunk& run) {
      if (done && starts_[row] == starts_[row + 1]) return;
      body(Segment{run, positions_ + starts_[row], positions_ + starts_[row + 1]});
    };
    const int64_t rows = rows_ + sources_;
    cpu::parallel_for(rows, rows * problem_.inners * kWorkPerItem, [&](int64_t from, int64_t to) {
      for_rows(problem_, problem_.slots, row_at(from), row_at(to), visit);
    });
  }

 private:
  // The first row of output that has at least `work` rows before it, counting those of src as well.
  int64_t row_at(int64_t work) const {
    const auto is_early = [&](const int64_t& start) { return start + (&start - starts_) < work; };
    return std::partition_point(starts_, starts_ + rows_, is_early) - starts_;
  }

  const Problem& problem_;
  int64_t rows_, sources_;
  int64_t* starts_;
  Count* positions_;
};

// Merges term(value, k) into tally[k], for each of the segment's rows.
template <class A, Mode kHow, class S, class Term>
TE_HOST_DEVICE void reduce_segment(const View& src, const Segment& segment, S* tally,
                                   const Term& term) {
  const int64_t width = segment.slots.inners;
  const bool is_long = segment.length() > kRowsPerPiece;
  Buffer<S> partial;
  S* into = is_long ? partial.data() : tally;
  for (Segment piece = segment; piece.begin < segment.end; piece.begin = piece.end) {
    piece.end = piece.begin + std::min<int64_t>(kRowsPerPiece, segment.end - piece.begin);
    if (is_long) std::fill_n(into, width, identity<S>(kHow));
    piece.for_sources<A>(src, [&](const A* values, const RowChunk&) {
#pragma GCC ivdep
      for (int64_t k = 0; k < width; ++k) into[k] = merge<S>(kHow, into[k], term(values[k], k));
    });
    if (is_long) merge_run(kHow, tally, into, width);
  }
}

template <class A>
TE_HOST_DEVICE void forward_segment(const Problem& problem, const Segment& segment) {
  Buffer<A> buffer;
  const RowChunk& slots = segment.slots;
  const Count count = segment.length();
  if (count == 0) return copy_run(problem.input, slots, problem.output, slots);

  A* values = destination(problem.output, slots, buffer);
  if (problem.include_self) {
    const A* input = read(problem.input, slots, buffer);
    if (input != values) std::copy_n(input, slots.inners, values);
  } else {
    std::fill_n(values, slots.inners, identity<A>(problem.mode));
  }
  specialise_merge(problem.mode, [&](auto mode) {
    reduce_segment<A, mode.value>(problem.src, segment, values,
                                  [](A value, int64_t) { return value; });
  });
  if (problem.mode == Mode::Mean) {
    const Count terms = count + (problem.include_self ? 1 : 0);
    for (int64_t k = 0; k < slots.inners; ++k) values[k] = mean(values[k], terms);
  }
  write(problem.output, slots, values);
}

// For a product, max or min.
template <class A>
void backward_segment(const Problem& problem, const Gradients& gradients, const Segment& segment) {
  Buffer<A> output_buffer, shares;
  Buffer<Count> counts;
  const RowChunk& slots = segment.slots;
  if (segment.length() == 0) return copy_run(gradients.output, slots, gradients.input, slots);
  const A* output = is_extreme(problem.mode) ? read(problem.output, slots, output_buffer) : nullptr;
  start_tally(problem, slots, output, shares.data(), counts.data());
  if (problem.mode == Mode::Prod) {
    reduce_segment<A, Mode::Sum>(problem.src, segment, counts.data(), [](A value, int64_t) {
      return is_counted<A>(Mode::Prod, value, 0);
    });
    reduce_segment<A, Mode::Prod>(problem.src, segment, shares.data(),
                                  [](A value, int64_t) { return factor(value); });
  } else {
    reduce_segment<A, Mode::Sum>(problem.src, segment, counts.data(), [output](A value, int64_t k) {
      return is_counted(Mode::Max, value, output[k]);
    });
  }
  share_slots(problem, gradients, slots, output, shares.data(), counts.data());

  if (gradients.src.data == nullptr) return;
  Buffer<A> buffer;
  const Count* ahead = segment.begin + kRowsAhead;
  segment.for_sources<A>(problem.src, [&](const A* values, const RowChunk& run) {
    prefetch_run(gradients.src, at_middle(run, *ahead++));
    A* grad = destination(gradients.src, run, buffer);
    value_gradients(problem.mode, shares.data(), values, output, counts.data(), run.inners, grad);
    write(gradients.src, run, grad);
  });
}

}  // namespace
}  // namespace torch_ext::scattering
