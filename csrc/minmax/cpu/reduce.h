// Reduces a tile's running sums along the broadcast dimensions, into their totals. These loops read
// up to a register past the last sum.
#pragma once

#include "cpu/copy.h"
#include "minmax/cpu/lines.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

// Selects the first `count` lanes.
template <class Sum>
TE_INLINE inline auto first_lanes(int64_t count) {
  Vector<Sum> lanes{};
  for (int lane = 0; lane < kLanes<Vector<Sum>>; ++lane) lanes[lane] = lane;
  return lanes < static_cast<Sum>(count);
}

// Sums each [rows.size, rows.from] matrix in `sums` over its rows, into the first row.
template <class Sum>
void add_rows(const LoopNest& matrices, Axis rows, Sum* sums) {
  using Sums = Vector<Sum>;
  const int64_t width = rows.from;
  const int64_t last = (width - 1) / kLanes<Sums> * kLanes<Sums>;
  const auto in_row = first_lanes<Sum>(width - last);
  matrices.for_each<0>(sums, sums, [=](Sum* first, const Sum* /*same*/) TE_INLINE {
    for (int64_t at = 0; at <= last; at += kLanes<Sums>) {
      Sums total{};
      for (int64_t begin = 0; begin < rows.size; begin += kTermsPerFloatSum) {
        const int64_t end = std::min(begin + kTermsPerFloatSum, rows.size);
        Sums sum{};
        for (int64_t row = begin; row < end; ++row) sum += load<Sums>(first + row * width + at);
        total += sum;
      }
      store(first + at, at < last ? total : in_row ? total : load<Sums>(first + at));
    }
  });
}

// Adds each line of `sums` to one total.
template <class Sum>
void add_to_one(const LoopNest& loops, Total<Sum>* totals, const Sum* sums) {
  using Sums = Vector<Sum>;
  const int64_t size = loops.axes[0].size;
  if (size <= 3) {
    return loops.for_each<1>(totals, sums, [=](Total<Sum>* total, const Sum* line) TE_INLINE {
      *total += line[0] + (size > 1 ? line[1] : 0) + (size > 2 ? line[2] : 0);
    });
  }
  const int64_t last = (size - 1) / kLanes<Sums> * kLanes<Sums>;
  const auto in_line = first_lanes<Sum>(size - last);
  loops.for_each<1>(totals, sums, [=](Total<Sum>* total, const Sum* line) TE_INLINE {
    Sums sum = in_line ? load<Sums>(line + last) : Sums{};
    for (int64_t at = 0; at < last; at += kLanes<Sums>) sum += load<Sums>(line + at);
    *total += sum_lanes(sum);
  });
}

// Adds each line of `sums` to a line of totals.
template <class Sum>
void add_to_line(const LoopNest& loops, Total<Sum>* totals, const Sum* sums) {
  const int64_t size = loops.axes[0].size;
  loops.for_each<1>(totals, sums, [=](Total<Sum>* line, const Sum* terms) TE_INLINE {
#pragma omp simd
    for (int64_t at = 0; at < size; ++at) line[at] += terms[at];
  });
}

// `loops` go from `sums`, which is dense and is overwritten, to `totals`, whose stride is zero
// along the axes to be summed.
template <class Sum>
void add_to_totals(LoopNest loops, Total<Sum>* totals, Sum* sums) {
  // Outer axes go first, since they take whole registers.
  for (int axis = loops.count - 1; axis > 0; --axis) {
    if (loops.axes[axis].to != 0) continue;
    LoopNest matrices;
    for (int outer = axis + 1; outer < loops.count; ++outer) {
      matrices.add({loops.axes[outer].size, loops.axes[outer].from, loops.axes[outer].from});
    }
    add_rows(matrices, loops.axes[axis], sums);
    std::shift_left(loops.axes + axis, std::end(loops.axes), 1);
    loops.axes[--loops.count] = {};
  }
  loops.axes[0].to == 0 ? add_to_one(loops, totals, sums) : add_to_line(loops, totals, sums);
}

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
