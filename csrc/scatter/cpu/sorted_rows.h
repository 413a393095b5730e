// Merges whole rows. They are sorted by slot, so that each row of a result is computed in cache and
// written once. Threads take ranges of slots, and share the crowded ones.
#pragma once

#include <numeric>
#include <vector>

#include "scatter/cpu/elementwise.h"
#include "scatter/cpu/rows.h"

namespace torch_ext::scattering {
namespace {

// A run of a row of slots, and the positions of the rows of src that go there, in order.
struct Segment {
  RowPart slots;
  const Count* begin;
  const Count* end;

  int64_t length() const { return end - begin; }

  // A long segment is always cut into the same pieces, whether or not threads share it.
  static constexpr int64_t kPiece = 512;
  int64_t pieces() const { return ceil_div(length(), kPiece); }
  Segment piece(int64_t number) const {
    return {slots, begin + number * kPiece, begin + std::min(length(), (number + 1) * kPiece)};
  }

  // Calls body(the run's values in src, its box) for each row.
  template <class A, class Body>
  TE_HOST_DEVICE void for_sources(const View& src, const Body& body) const {
    Buffer<A> buffer;
    const RowPart first = at_middle(slots, 0);
    const auto* rows = static_cast<const char*>(address(src, first));
    const int64_t step = src.middle_stride * element_bytes(src);
    const int64_t fetched = std::min(first.inners * element_bytes(src), kBytesAhead);
    const bool direct = in_place<A>(src, first) != nullptr;
    for (const Count* position = begin; position < end; ++position) {
      prefetch(rows + position[kRowsAhead] * step, fetched);
      const RowPart run = at_middle(first, *position);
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
        start_memory_(allocate, rows_ + 2),
        position_memory_(allocate, sources_ + kRowsAhead),
        starts_(start_memory_.get()),
        positions_(position_memory_.get()) {
    Scratch<int64_t> target_memory(allocate, sources_);
    int64_t* targets = target_memory.get();
    locate_rows(problem, targets);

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

  // Rows that no item names are left out, if their result is `done` already.
  template <class Body>
  void for_each_segment(bool done, const Body& body) const {
    const int64_t work = rows_ + sources_;
    const int64_t crowd = std::max(work / (8 * at::get_num_threads()), 4 * Segment::kPiece);
    const auto visit = [&](int64_t begin, int64_t end) {
      for_rows(problem_, problem_.slots, begin, end, [&](int64_t row, const RowPart& run) {
        if (done && starts_[row] == starts_[row + 1]) return;
        body(Segment{run, positions_ + starts_[row], positions_ + starts_[row + 1]});
      });
    };
    // The rows between crowded ones are split into equal amounts of work.
    const auto share = [&](int64_t begin, int64_t end) {
      const int64_t first = begin + starts_[begin];
      parallel(end + starts_[end] - first, ceil_div(2 * kGrain, problem_.inners),
               [&](int64_t from, int64_t to) { visit(row_at(first + from), row_at(first + to)); });
    };
    int64_t begin = 0;
    for (int64_t source = 0; source < sources_; source += crowd) {
      const int64_t row = std::upper_bound(starts_, starts_ + rows_, source) - starts_ - 1;
      if (row < begin || starts_[row + 1] - starts_[row] < crowd) continue;
      share(begin, row);
      visit(row, row + 1);
      begin = row + 1;
    }
    share(begin, rows_);
  }

 private:
  // The first row that has at least `work` rows and sources before it.
  int64_t row_at(int64_t work) const {
    const auto is_early = [&](const int64_t& start) { return start + (&start - starts_) < work; };
    return std::partition_point(starts_, starts_ + rows_, is_early) - starts_;
  }

  const Problem& problem_;
  int64_t rows_, sources_;
  Scratch<int64_t> start_memory_;
  Scratch<Count> position_memory_;
  int64_t* starts_;
  Count* positions_;
};

template <class S>
__attribute__((noinline)) void fold_pieces(Mode mode, const Segment& segment, S* tally,
                                           c10::function_ref<void(const Segment&, S*)> fold_piece) {
  const int64_t width = segment.slots.inners;
  std::vector<S> partials(segment.pieces() * width);
  parallel(segment.pieces(), 1, [&](int64_t begin, int64_t end) {
    Buffer<S> partial;
    for (int64_t piece = begin; piece < end; ++piece) {
      std::fill_n(partial.data(), width, identity<S>(mode));
      fold_piece(segment.piece(piece), partial.data());
      std::copy_n(partial.data(), width, &partials[piece * width]);
    }
  });
  for (int64_t piece = 0; piece < segment.pieces(); ++piece) {
    merge_run(mode, tally, &partials[piece * width], width);
  }
}

// Merges term(value, k) into tally[k], for each of the segment's rows.
template <class A, Mode kHow, class S, class Term>
TE_HOST_DEVICE void fold_segment(const View& src, const Segment& segment, S* tally,
                                 const Term& term) {
  const auto fold_piece = [&](const Segment& piece, S* __restrict into) {
    const int64_t width = piece.slots.inners;
    piece.for_sources<A>(src, [&](const A* values, const RowPart&) {
#pragma GCC ivdep
      for (int64_t k = 0; k < width; ++k) into[k] = merge<S>(kHow, into[k], term(values[k], k));
    });
  };
  if (segment.length() <= Segment::kPiece) return fold_piece(segment, tally);
  fold_pieces<S>(kHow, segment, tally, fold_piece);
}

template <class A>
TE_HOST_DEVICE void forward_segment(const Problem& problem, const Segment& segment) {
  Buffer<A> buffer;
  const RowPart& slots = segment.slots;
  const Count count = segment.length();
  if (count == 0) return copy_run(problem.input, slots, problem.output, slots);

  A* values = destination(problem.output, slots, buffer);
  if (problem.include_self) {
    const A* input = read(problem.input, slots, buffer);
    if (input != values) convert(input, slots.inners, values);
  } else {
    std::fill_n(values, slots.inners, identity<A>(problem.mode));
  }
  specialise_merge(problem.mode, [&](auto mode) {
    fold_segment<A, mode.value>(problem.src, segment, values,
                                [](A value, int64_t) { return value; });
  });
  if (problem.mode == Mode::Mean) {
    const Count terms = count + (problem.include_self ? 1 : 0);
    for (int64_t k = 0; k < slots.inners; ++k) values[k] = mean(values[k], terms);
  }
  write(problem.output, slots, values);
}

template <class A>
void forward_sorted_rows(const Problem& problem, Allocate allocate) {
  SortedRows(problem, allocate)
      .for_each_segment(problem.input.data == problem.output.data,
                        [&](const Segment& segment) { forward_segment<A>(problem, segment); });
}

// For a product, max or min.
template <class A>
void backward_segment(const Problem& problem, const Gradients& gradients, const Segment& segment) {
  Buffer<A> output_buffer, shares;
  Buffer<Count> counts;
  const RowPart& slots = segment.slots;
  if (segment.length() == 0) return copy_run(gradients.output, slots, gradients.input, slots);
  const A* output = is_extreme(problem.mode) ? read(problem.output, slots, output_buffer) : nullptr;
  start_tally(problem, slots, output, shares.data(), counts.data());
  if (problem.mode == Mode::Prod) {
    fold_segment<A, Mode::Sum>(problem.src, segment, counts.data(), [](A value, int64_t) {
      return is_counted<A>(Mode::Prod, value, 0);
    });
    fold_segment<A, Mode::Prod>(problem.src, segment, shares.data(),
                                [](A value, int64_t) { return factor(value); });
  } else {
    fold_segment<A, Mode::Sum>(problem.src, segment, counts.data(), [output](A value, int64_t k) {
      return is_counted(Mode::Max, value, output[k]);
    });
  }
  share_slots(problem, gradients, slots, output, shares.data(), counts.data());

  if (gradients.src.data == nullptr) return;
  const bool streams = outgrows_cache(gradients.src, all_items(problem));
  const auto distribute = [&](const Segment& piece) {
    Buffer<A> buffer;
    const Count* ahead = piece.begin + kRowsAhead;
    piece.for_sources<A>(problem.src, [&](const A* values, const RowPart& run) {
      if (!streams) prefetch_run(gradients.src, at_middle(run, *ahead++));
      A* grad = destination(gradients.src, run, buffer, streams);
      value_gradients(problem.mode, shares.data(), values, output, counts.data(), run.inners, grad);
      write(gradients.src, run, grad, streams);
    });
  };
  if (segment.length() <= Segment::kPiece) return distribute(segment);
  parallel(segment.pieces(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) distribute(segment.piece(piece));
  });
}

template <class A>
void backward_sorted_rows(const Backward& args) {
  const bool input_unwanted = args.gradients.input.data == nullptr;
  SortedRows(args.problem, args.allocate)
      .for_each_segment(input_unwanted, [&](const Segment& segment) {
        backward_segment<A>(args.problem, args.gradients, segment);
      });
}

}  // namespace
}  // namespace torch_ext::scattering
