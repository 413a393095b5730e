// The steps of forward and backward, each for one group of slots or items. Every slot has a value
// and a count, which start() sets, the items' terms update, and the last steps read.
#pragma once

#include "scatter/cuda/atomics.h"

namespace torch_ext::scattering {
namespace {

// A value or a count for each slot, contiguous from `first_outer` on. Counts of whole rows have
// inner stride 0.
template <class S>
struct SlotArray {
  S* data;
  int64_t outer_stride, middle_stride, inner_stride;
  int64_t first_outer;

  template <class G>
  __device__ __forceinline__ Four<int64_t> offsets(G slots) const {
    slots.outer -= first_outer;
    return slots.offsets({nullptr, outer_stride, middle_stride, inner_stride});
  }

  template <class G>
  __device__ __forceinline__ Four<S> load(const G& slots) const {
    if (inner_stride != 0) return load_at<S, G::kVectorized>(data, offsets(slots), slots.members);
    const S value = slots.has(0) ? data[offsets(slots)[0]] : 0;
    return {value, value, value, value};
  }

  template <class G>
  __device__ __forceinline__ void store(G slots, const Four<S>& values) const {
    slots.outer -= first_outer;
    scattering::store({data, outer_stride, middle_stride, inner_stride, kDtype<S>}, slots, values);
  }
};

struct Job {
  Problem problem;
  Gradients gradients;
  bool backward, has_values, has_counts;
  int64_t first_slot = 0, end_slot = problem.slots;  // along dim: those that this pass updates

  // The slots of a group of items, as far as this pass updates them.
  template <class G>
  __device__ __forceinline__ G slots_in_pass(const G& items) const {
    const G slots = slots_of(problem, items);
    if (G::kVectorized) return slots;
    return slots.where(
        [&](int k) { return slots.middles[k] >= first_slot && slots.middles[k] < end_slot; });
  }
};

template <class A>
struct State {
  SlotArray<A> values;
  SlotArray<Count> counts;
};

// A sum or product, or forward's max or min.
template <class A>
struct ValueReducer {
  using Slot = A;

  TE_HOST_DEVICE static Mode mode(const Job& job) {
    return job.problem.mode == Mode::Mean ? Mode::Sum : job.problem.mode;
  }

  template <class G>
  __device__ __forceinline__ static Four<A> start(const Job& job, const G& slots) {
    Four<A> values;
    TE_FOR_GROUP(k) values[k] = identity<A>(mode(job));
    if (job.problem.include_self) values = read(job, job.problem.input, slots);
    TE_FOR_GROUP(k) values[k] = comparable(mode(job), values[k]);
    return values;
  }

  template <class G>
  __device__ __forceinline__ static Updates<A> terms(const Job& job, const SlotArray<A>& array,
                                                     const G& items) {
    const G slots = job.slots_in_pass(items);
    return {array.offsets(slots), read(job, job.problem.src, items), slots.members};
  }

  template <class G>
  __device__ __forceinline__ static Four<A> read(const Job& job, const View& view, const G& group) {
    Four<A> values = load<A>(view, group);
    if (job.backward) TE_FOR_GROUP(k) values[k] = factor(values[k]);
    return values;
  }
};

// What is_counted() says in backward; else the items, or in a replace the last one's position + 1.
template <class A>
struct CountReducer {
  using Slot = Count;

  TE_HOST_DEVICE static Mode mode(const Job& job) {
    return job.problem.mode == Mode::Replace ? Mode::Max : Mode::Sum;
  }

  TE_HOST_DEVICE static bool by_value(const Job& job) {
    return std::is_floating_point_v<A> && job.backward && gradient_needs_values(job.problem.mode);
  }

  template <class G>
  __device__ __forceinline__ static Four<Count> start(const Job& job, const G& slots) {
    if (!job.backward || !job.problem.include_self) return {};
    return counted(job, job.problem.input, slots, slots);
  }

  template <class G>
  __device__ __forceinline__ static Updates<Count> terms(const Job& job,
                                                         const SlotArray<Count>& array,
                                                         const G& items) {
    const G slots = job.slots_in_pass(items);
    Four<Count> counts = counted(job, job.problem.src, items, slots);
    if (job.problem.mode == Mode::Replace) TE_FOR_GROUP(k) counts[k] = items.middles[k] + 1;
    return {array.offsets(slots), counts,
            slots.where([&](int k) { return counts[k] != 0; }).members};
  }

  template <class G>
  __device__ __forceinline__ static Four<Count> counted(const Job& job, const View& view,
                                                        const G& group, const G& slots) {
    Four<Count> counts{1, 1, 1, 1};
    if (by_value(job)) {
      const Four<A> values = load<A>(view, group);
      const Four<A> output =
          is_extreme(job.problem.mode) ? load<A>(job.problem.output, slots) : Four<A>{};
      TE_FOR_GROUP(k) counts[k] = is_counted(job.problem.mode, values[k], output[k]);
    }
    return counts;
  }
};

template <class A>
struct WriteOutput {
  template <class G>
  __device__ __forceinline__ static void run(const Job& job, const State<A>& state,
                                             const G& slots) {
    const Problem& problem = job.problem;
    const Four<Count> counts = job.has_counts ? state.counts.load(slots) : Four<Count>{};
    Four<A> values;
    if (problem.mode == Mode::Replace) {
      G winners = slots.where([&](int k) { return counts[k] != 0; });
      TE_FOR_GROUP(k) winners.middles[k] = int64_t{counts[k]} - 1;
      values = load<A>(problem.src, winners);
    } else {
      values = state.values.load(slots);
    }
    const Four<A> input = load<A>(
        problem.input, slots.where([&](int k) { return !problem.include_self && counts[k] == 0; }));
    TE_FOR_GROUP(k) {
      values[k] = finish(problem.mode, problem.include_self, input[k], values[k], counts[k]);
    }
    store(problem.output, slots, values);
  }
};

// The gradients of the values in `group` of `view`, which went to `slots`.
template <class A, class G>
__device__ __forceinline__ Four<A> value_gradients(const Job& job, const State<A>& state,
                                                   const View& view, const G& group,
                                                   const G& slots) {
  const Mode mode = job.problem.mode;
  if (mode == Mode::Sum) return load<A>(job.gradients.output, slots);

  const Four<A> values = gradient_needs_values(mode) ? load<A>(view, group) : Four<A>{};
  const Four<A> output = is_extreme(mode) ? load<A>(job.problem.output, slots) : Four<A>{};
  // Most values lose a max, min or replace, and then need nothing more from their slot.
  G sharing = slots.where(
      [&](int k) { return !is_extreme(mode) || is_counted(mode, values[k], output[k]); });
  const Four<Count> counts = state.counts.load(sharing);
  if (mode == Mode::Replace) {
    sharing = slots.where([&](int k) { return counts[k] == group.middles[k] + 1; });
  }
  Four<A> grad = load<A>(job.gradients.output, sharing);
  if (mode == Mode::Replace) return grad;

  const Four<A> products = mode == Mode::Prod ? state.values.load(slots) : Four<A>{};
  TE_FOR_GROUP(k) {
    const A share = slot_share(mode, grad[k], counts[k], products[k]);
    grad[k] = value_gradient(mode, share, values[k], output[k], counts[k]);
  }
  return grad;
}

template <class A>
struct WriteInputGradient {
  template <class G>
  __device__ __forceinline__ static void run(const Job& job, const State<A>& state,
                                             const G& slots) {
    Four<A> grad;
    if (job.problem.include_self) {
      grad = value_gradients(job, state, job.problem.input, slots, slots);
    } else {
      const Four<Count> counts = state.counts.load(slots);
      grad = load<A>(job.gradients.output, slots);
      TE_FOR_GROUP(k) grad[k] = kept_gradient(grad[k], counts[k]);
    }
    store(job.gradients.input, slots, grad);
  }
};

template <class A>
struct WriteSrcGradient {
  template <class G>
  __device__ __forceinline__ static void run(const Job& job, const State<A>& state,
                                             const G& items) {
    store(job.gradients.src, items,
          value_gradients(job, state, job.problem.src, items, slots_of(job.problem, items)));
  }
};

}  // namespace
}  // namespace torch_ext::scattering
