// Sums and products in a fixed order, from an index that is sorted along dim. One thread takes a
// slot's whole run of items. So that a long run is no slower, each aligned span of 32, 32^2, ...
// items that share a slot is merged beforehand.
#pragma once

#include "scatter/cuda/steps.h"

namespace torch_ext::scattering {
namespace {

constexpr int kSpanBits = 5;
constexpr int kSpan = 1 << kSpanBits;
constexpr int kLevels = 32 / kSpanBits + 1;

// One column of items, sorted by slot. Level 0 is the items themselves.
template <class A>
struct SortedColumn {
  const Job& job;
  const A* spans;  // the levels from 1 on, each [outer, span, inner]
  int64_t outer, inner;
  const int64_t* slots;
  const int64_t* positions;

  __device__ __forceinline__ SortedColumn(const Job& job, SortedIndex sorted, const A* spans,
                                          int64_t outer, int64_t inner)
      : job(job), spans(spans), outer(outer), inner(inner) {
    const Problem& problem = job.problem;
    const int64_t column = problem.moves_rows() ? outer : outer * problem.inners + inner;
    slots = sorted.slots + column * problem.positions;
    positions = sorted.positions + column * problem.positions;
  }

  TE_HOST_DEVICE static int64_t level_start(const Problem& problem, int level) {
    int64_t spans = 0;
    for (int below = 1; below < level; ++below) spans += problem.positions >> below * kSpanBits;
    return spans * problem.outers * problem.inners;
  }

  __device__ __forceinline__ A value(int level, int64_t span) const {
    const Problem& problem = job.problem;
    if (level > 0) {
      const int64_t row = outer * (problem.positions >> level * kSpanBits) + span;
      return spans[level_start(problem, level) + row * problem.inners + inner];
    }
    return ValueReducer<A>::read(job, problem.src,
                                 Group<false>{outer, inner, {positions[span]}, false, 1})[0];
  }

  __device__ __forceinline__ int64_t first_from(int64_t slot) const {
    int64_t low = 0;
    for (int64_t high = job.problem.positions; low < high;) {
      const int64_t middle = (low + high) / 2;
      const bool before = slots[middle] < slot;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }
};

// Calls body(number, outer, middle, inner) for each element of [outers, middles, inners].
template <class Body>
__device__ __forceinline__ void for_each_element(const Problem& problem, int64_t middles,
                                                 const Body& body) {
  const int64_t count = problem.outers * middles * problem.inners;
  for (int64_t number = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; number < count;
       number += int64_t{gridDim.x} * blockDim.x) {
    const int64_t row = number / problem.inners;
    body(number, row / middles, row % middles, number % problem.inners);
  }
}

template <class A>
__global__ void merge_spans(const __grid_constant__ Job job, SortedIndex sorted, A* spans,
                            int level) {
  const int shift = level * kSpanBits;
  const Mode mode = ValueReducer<A>::mode(job);
  for_each_element(job.problem, job.problem.positions >> shift,
                   [&](int64_t number, int64_t outer, int64_t span, int64_t inner) {
                     const SortedColumn<A> column(job, sorted, spans, outer, inner);
                     if (column.slots[span << shift] != column.slots[((span + 1) << shift) - 1])
                       return;
                     A value = identity<A>(mode);
                     for (int k = 0; k < kSpan; ++k) {
                       value = merge(mode, value, column.value(level - 1, span * kSpan + k));
                     }
                     spans[SortedColumn<A>::level_start(job.problem, level) + number] = value;
                   });
}

template <class A>
__global__ void merge_runs(const __grid_constant__ Job job, SortedIndex sorted, const A* spans,
                           A* values) {
  const Problem& problem = job.problem;
  const Mode mode = ValueReducer<A>::mode(job);
  for_each_element(
      problem, problem.slots, [&](int64_t number, int64_t outer, int64_t slot, int64_t inner) {
        const SortedColumn<A> column(job, sorted, spans, outer, inner);
        CUDA_KERNEL_ASSERT(column.slots[0] >= 0 &&
                           column.slots[problem.positions - 1] < problem.slots &&
                           "scatter: an index is out of range for input along dim");
        int64_t at = column.first_from(slot);
        A value = values[number];
        while (at < problem.positions && column.slots[at] == slot) {
          int level = 0;
          for (int64_t span = kSpan; (at & (span - 1)) == 0 && at + span <= problem.positions &&
                                     column.slots[at + span - 1] == slot;
               span <<= kSpanBits) {
            ++level;
          }
          value = merge(mode, value, column.value(level, at >> level * kSpanBits));
          at += int64_t{1} << level * kSpanBits;
        }
        values[number] = value;
      });
}

template <class A>
void reduce_in_order(const Job& job, SortedIndex sorted, A* values, Allocate allocate,
                     const CudaContext& context) {
  const Problem& problem = job.problem;
  const auto grid = [&](int64_t middles) {
    return grid_size(problem.outers * middles * problem.inners, kThreads, context);
  };
  A* spans = allocate_array<A>(allocate, SortedColumn<A>::level_start(problem, kLevels));
  for (int level = 1; level < kLevels; ++level) {
    start_kernel(merge_spans<A>, grid(problem.positions >> level * kSpanBits), kThreads, context,
                 job, sorted, spans, level);
  }
  start_kernel(merge_runs<A>, grid(problem.slots), kThreads, context, job, sorted, spans, values);
}

}  // namespace
}  // namespace torch_ext::scattering
