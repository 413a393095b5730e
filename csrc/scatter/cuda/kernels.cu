// Where the slots of whole outers fit in shared memory, one kernel runs all steps on them. Else
// each step is a kernel over the whole tensor.
#include "scatter/cuda/deterministic.h"

namespace torch_ext {
namespace scattering {
namespace {

template <class S>
TE_HOST_DEVICE SlotArray<S> slot_array(const Problem& problem, S* data, int64_t first_outer = 0) {
  return {data, problem.slots * problem.inners, problem.inners, 1, first_outer};
}

// Threads stay together to the end, because some steps exchange values within a warp.
template <bool kVectorized, class Body>
__device__ __forceinline__ void for_groups(const GroupGrid& groups, int64_t begin, int64_t end,
                                           int64_t step, const Body& body) {
  for (int64_t first = begin; first < end; first += step) {
    body(groups.group<kVectorized>(first + threadIdx.x, end));
  }
}

template <bool kVectorized, class Body>
__device__ __forceinline__ void for_all_groups(const GroupGrid& groups, const Body& body) {
  for_groups<kVectorized>(groups, int64_t{blockIdx.x} * kThreads, groups.count(),
                          int64_t{gridDim.x} * kThreads, body);
}

template <class Reducer, bool kVectorized>
__global__ void __launch_bounds__(kThreads)
    start_slots(const __grid_constant__ Job job, const SlotArray<typename Reducer::Slot> array,
                const GroupGrid groups) {
  for_all_groups<kVectorized>(groups, [&](const Group<kVectorized>& slots) {
    array.store(slots, Reducer::start(job, slots));
  });
}

template <class Reducer, bool kVectorized>
__global__ void __launch_bounds__(kThreads, resident_blocks(kVectorized))
    reduce_items(const __grid_constant__ Job job, const SlotArray<typename Reducer::Slot> array,
                 const GroupGrid groups) {
  __shared__ SlotCache<typename Reducer::Slot> cache;
  const Mode mode = Reducer::mode(job);
  cache.clear(mode);
  for_all_groups<kVectorized>(groups, [&](const Group<kVectorized>& items) {
    auto updates = Reducer::terms(job, array, items);
    if (!items.along_inner) updates.join_in_warp(mode);
    cache.update(mode, updates, array.data);
  });
  cache.flush(mode, array.data);
}

template <class Step, bool kVectorized, class A>
__global__ void __launch_bounds__(kThreads)
    write_result(const __grid_constant__ Job job, const State<A> state, const GroupGrid groups) {
  for_all_groups<kVectorized>(
      groups, [&](const Group<kVectorized>& group) { Step::run(job, state, group); });
}

template <class A, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBackward ? 3 : 4)
    run_in_shared_memory(const __grid_constant__ Job job, const GroupGrid slots,
                         const GroupGrid items, int64_t outers_per_block) {
  __shared__ __align__(16) char memory[kSharedBytes];
  const Problem& problem = job.problem;
  const int64_t first = blockIdx.x * outers_per_block;
  const int64_t end =
      first + outers_per_block < problem.outers ? first + outers_per_block : problem.outers;
  const int64_t values = job.has_values ? outers_per_block * problem.slots * problem.inners : 0;
  const State<A> state{
      slot_array(problem, reinterpret_cast<A*>(memory), first),
      slot_array(problem, reinterpret_cast<Count*>(memory + values * sizeof(A)), first)};

  const auto for_own = [&](const GroupGrid& groups, const auto& body) {
    for_groups<false>(groups, first * groups.per_outer(), end * groups.per_outer(), kThreads, body);
  };
  const auto reduce = [&](auto how, const auto& array) {
    using Reducer = decltype(how);
    for_own(slots,
            [&](const Group<false>& group) { array.store(group, Reducer::start(job, group)); });
    __syncthreads();
    for_own(items, [&](const Group<false>& group) {
      auto updates = Reducer::terms(job, array, group);
      if (!group.along_inner) updates.join_in_warp(Reducer::mode(job));
      updates.apply(Reducer::mode(job), array.data);
    });
  };
  if (job.has_values) reduce(ValueReducer<A>{}, state.values);
  if (job.has_counts) reduce(CountReducer<A>{}, state.counts);
  __syncthreads();

  const auto write = [&](auto step, const GroupGrid& groups) {
    for_own(groups, [&](const Group<false>& group) { decltype(step)::run(job, state, group); });
  };
  if constexpr (kBackward) {
    if (job.gradients.input.data != nullptr) write(WriteInputGradient<A>{}, slots);
    if (job.gradients.src.data != nullptr) write(WriteSrcGradient<A>{}, items);
  } else {
    write(WriteOutput<A>{}, slots);
  }
}

// How many outers a block can take in shared memory, or 0 where that would leave the GPU idle.
template <class A>
int64_t outers_per_block(const Job& job, const CudaContext& context) {
  const Problem& problem = job.problem;
  const int64_t bytes = (job.has_values ? sizeof(A) : 0) + (job.has_counts ? sizeof(Count) : 0);
  const int64_t work = std::max(problem.slots, problem.positions) * problem.inners;
  const bool spreads = !problem.moves_rows() && 2 * problem.outers >= context.multiprocessors;
  if (bytes == 0 || (work > kBlockWork && !spreads)) return 0;
  return std::min({kSharedBytes / (bytes * problem.slots * problem.inners),
                   ceil_div(kBlockWork, work), ceil_div(problem.outers, context.multiprocessors)});
}

GroupGrid slot_groups(const Problem& problem) {
  return {problem.outers, problem.slots, problem.inners, problem.inners};
}

// Items go by tiles of columns, whose slots stay in the L2 cache.
GroupGrid item_groups(const Problem& problem) {
  const int64_t tile_width =
      problem.moves_rows()
          ? problem.inners
          : std::max<int64_t>(std::bit_floor<uint64_t>(kSlotsPerTile / problem.slots), 32);
  return {problem.outers, problem.positions, problem.inners, tile_width};
}

// A single column cannot be tiled. It reads its items several times, for a range of slots each.
int64_t reduction_passes(const Problem& problem, int64_t slot_bytes) {
  const int64_t passes = ceil_div(problem.slots * slot_bytes, kBytesPerPass);
  const bool pays = problem.inners == 1 && problem.positions > 2 * problem.slots;
  return pays && passes <= kMostPasses ? passes : 1;
}

bool is_vectorizable(const Job& job) {
  const Problem& problem = job.problem;
  const auto allows = [](const View& view) {
    if (view.data == nullptr) return true;
    const int64_t bytes = view.dtype == ScalarType::Float ? 4 : 2;
    const int64_t strides = view.middle_stride | view.outer_stride;
    return view.inner_stride == 1 && strides % kGroup == 0 &&
           reinterpret_cast<uintptr_t>(view.data) % (kGroup * bytes) == 0;
  };
  return problem.moves_rows() && problem.inners % kGroup == 0 && allows(problem.input) &&
         allows(problem.src) && allows(problem.output) && allows(job.gradients.output);
}

// Calls body(whether the job's groups are vectorized). Only the common dtypes get such kernels.
template <class A, class Body>
void dispatch_vectorized(const Job& job, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (is_vectorizable(job)) return body(std::true_type{});
  }
  body(std::false_type{});
}

// The steps as kernels over global memory. The constructor runs the reductions.
template <class A>
class GlobalSteps {
 public:
  GlobalSteps(const Job& job, SortedIndex sorted, Allocate allocate, const CudaContext& context)
      : job_(job), context_(context) {
    if (job.has_values) {
      state_.values =
          slot_array(job.problem, reduces_in_output() ? static_cast<A*>(job.problem.output.data)
                                                      : allocate_array<A>(allocate, slots(job)));
      start<ValueReducer<A>>(job, state_.values);
      if (sorted.slots == nullptr) {
        reduce<ValueReducer<A>>(job, state_.values);
      } else if constexpr (std::is_floating_point_v<A>) {
        reduce_in_order(job, sorted, state_.values.data, allocate, context);
      }
    }
    if (job.has_counts) {
      // Only a floating-point backward reads values here, so integers need no kernels of their own.
      using Counting = CountReducer<std::conditional_t<std::is_integral_v<A>, float, A>>;
      const Job counting = for_counts(job);
      state_.counts =
          slot_array(counting.problem, allocate_array<Count>(allocate, slots(counting)));
      start<Counting>(counting, state_.counts);
      reduce<Counting>(counting, state_.counts);
      if (counting.problem.inners < job.problem.inners) state_.counts.inner_stride = 0;
    }
  }

  bool reduces_in_output() const {
    return !job_.backward && job_.problem.output.dtype == kDtype<A>;
  }

  template <class Step>
  void write(const GroupGrid& groups) const {
    dispatch_vectorized<A>(job_, [&](auto vectorized) {
      start_kernel(write_result<Step, vectorized.value, A>, grid(groups), kThreads, context_, job_,
                   state_, groups);
    });
  }

 private:
  static int64_t slots(const Job& job) {
    return job.problem.outers * job.problem.slots * job.problem.inners;
  }

  // Where the elements of a row all count alike, one column stands for them.
  static Job for_counts(Job job) {
    if (job.problem.moves_rows() && !CountReducer<A>::by_value(job)) job.problem.inners = 1;
    return job;
  }

  unsigned grid(const GroupGrid& groups) const {
    return grid_size(groups.count(), kThreads, context_);
  }

  template <class Reducer>
  void start(const Job& job, const SlotArray<typename Reducer::Slot>& array) const {
    const GroupGrid groups = slot_groups(job.problem);
    dispatch_vectorized<A>(job, [&](auto vectorized) {
      start_kernel(start_slots<Reducer, vectorized.value>, grid(groups), kThreads, context_, job,
                   array, groups);
    });
  }

  // Blocks stay resident, so that each SlotCache is flushed once.
  template <class Reducer>
  void reduce(Job job, const SlotArray<typename Reducer::Slot>& array) const {
    const GroupGrid groups = item_groups(job.problem);
    const int64_t range =
        ceil_div(job.problem.slots, reduction_passes(job.problem, sizeof(*array.data)));
    for (job.first_slot = 0; job.first_slot < job.problem.slots; job.first_slot += range) {
      job.end_slot = job.first_slot + range;
      dispatch_vectorized<A>(job, [&](auto vectorized) {
        const unsigned blocks = resident_blocks(vectorized) * context_.multiprocessors;
        start_kernel(reduce_items<Reducer, vectorized.value>, std::min(grid(groups), blocks),
                     kThreads, context_, job, array, groups);
      });
    }
  }

  Job job_;
  CudaContext context_;
  State<A> state_{};
};

template <class A, bool kBackward>
void run(const Job& job, SortedIndex sorted, Allocate allocate, const CudaContext& context) {
  const Problem& problem = job.problem;
  const GroupGrid slots = slot_groups(problem);
  const GroupGrid items = item_groups(problem);
  if (const int64_t outers = outers_per_block<A>(job, context); outers > 0 && !sorted.slots) {
    return start_kernel(run_in_shared_memory<A, kBackward>, ceil_div(problem.outers, outers),
                        kThreads, context, job, slots, items, outers);
  }

  const GlobalSteps<A> steps(job, sorted, allocate, context);
  if constexpr (kBackward) {
    if (job.gradients.input.data != nullptr) steps.template write<WriteInputGradient<A>>(slots);
    if (job.gradients.src.data != nullptr) steps.template write<WriteSrcGradient<A>>(items);
  } else if (job.has_counts || !steps.reduces_in_output()) {
    steps.template write<WriteOutput<A>>(slots);
  }
}

}  // namespace
}  // namespace scattering

using namespace scattering;

template <>
void cuda_kernel(const Forward& args, const CudaContext& context) {
  const Problem& problem = args.problem;
  const Job job{.problem = problem,
                .backward = false,
                .has_values = problem.mode != Mode::Replace,
                .has_counts = forward_needs_counts(problem)};
  dispatch_computed<true>(problem.output.dtype, [&](auto zero) {
    run<decltype(zero), false>(job, args.sorted, args.allocate, context);
  });
}

template <>
void cuda_kernel(const Backward& args, const CudaContext& context) {
  const Job job{.problem = args.problem,
                .gradients = args.gradients,
                .backward = true,
                .has_values = args.problem.mode == Mode::Prod,
                .has_counts = backward_needs_counts(args.problem, args.gradients)};
  dispatch_computed<false>(args.gradients.output.dtype, [&](auto zero) {
    run<decltype(zero), true>(job, args.sorted, args.allocate, context);
  });
}

}  // namespace torch_ext
