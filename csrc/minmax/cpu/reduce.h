// Adds a tile's running sums to their totals. It reads up to a register past the last sum.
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

// In each matrix of `matrices`, adds the dense rows to the first.
template <class Sum>
void add_rows(const Box& matrices, Axis rows, Sum* sums) {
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
void add_to_one(const Box& box, Total<Sum>* totals, const Sum* sums) {
  using Sums = Vector<Sum>;
  const int64_t size = box.axes[0].size;
  if (size <= 3) {
    return box.for_each<1>(totals, sums, [=](Total<Sum>* total, const Sum* line) TE_INLINE {
      *total += line[0] + (size > 1 ? line[1] : 0) + (size > 2 ? line[2] : 0);
    });
  }
  const int64_t last = (size - 1) / kLanes<Sums> * kLanes<Sums>;
  const auto in_line = first_lanes<Sum>(size - last);
  box.for_each<1>(totals, sums, [=](Total<Sum>* total, const Sum* line) TE_INLINE {
    Sums sum = in_line ? load<Sums>(line + last) : Sums{};
    for (int64_t at = 0; at < last; at += kLanes<Sums>) sum += load<Sums>(line + at);
    *total += sum_lanes(sum);
  });
}

// Adds each line of `sums` to a line of totals.
template <class Sum>
void add_to_line(const Box& box, Total<Sum>* totals, const Sum* sums) {
  const int64_t size = box.axes[0].size;
  box.for_each<1>(totals, sums, [=](Total<Sum>* line, const Sum* terms) TE_INLINE {
#pragma omp simd
    for (int64_t at = 0; at < size; ++at) line[at] += terms[at];
  });
}

// Sums a box, which it overwrites, along the axes where the totals' stride is zero. Axis 0 is
// dense.
template <class Sum>
void add_to_totals(Box box, Total<Sum>* totals, Sum* sums) {
  // Outer axes go first, since they take whole registers.
  for (int axis = box.count - 1; axis > 0; --axis) {
    if (box.axes[axis].to != 0) continue;
    Box matrices;
    for (int outer = axis + 1; outer < box.count; ++outer) {
      matrices.add({box.axes[outer].size, box.axes[outer].from, box.axes[outer].from});
    }
    add_rows(matrices, box.axes[axis], sums);
    std::shift_left(box.axes + axis, std::end(box.axes), 1);
    box.axes[--box.count] = {};
  }
  box.axes[0].to == 0 ? add_to_one(box, totals, sums) : add_to_line(box, totals, sums);
}

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
