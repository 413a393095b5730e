// Where the slots of whole outers fit in shared memory, one kernel runs all steps on them. Else
// each step is a kernel over the whole tensor.
#include "scatter/cuda/deterministic.h"

namespace torch_ext {
namespace scattering {
namespace {

constexpr int kThreads = 256;
constexpr int kSharedBytes = 48 * 1024;

// Of a fold, on one multiprocessor.
constexpr int resident_blocks(bool packed) {
  return packed ? 6 : 4;
}

template <class S>
TE_HOST_DEVICE Tally<S> tally_over(const Problem& problem, S* data, int64_t first_outer = 0) {
  return {data, problem.slots * problem.inners, problem.inners, 1, first_outer};
}

// Threads stay together to the end, because some steps exchange values within a warp.
template <bool kPacked, class Body>
__device__ __forceinline__ void for_groups(const Walk& walk, int64_t begin, int64_t end,
                                           int64_t step, const Body& body) {
  for (int64_t first = begin; first < end; first += step) {
    body(walk.group<kPacked>(first + threadIdx.x, end));
  }
}

template <bool kPacked, class Body>
__device__ __forceinline__ void for_all_groups(const Walk& walk, const Body& body) {
  for_groups<kPacked>(walk, int64_t{blockIdx.x} * kThreads, walk.count(),
                      int64_t{gridDim.x} * kThreads, body);
}

template <class Fold, bool kPacked>
__global__ void __launch_bounds__(kThreads)
    start_slots(const __grid_constant__ Job job, const Tally<typename Fold::Slot> tally,
                const Walk walk) {
  for_all_groups<kPacked>(
      walk, [&](const Group<kPacked>& slots) { tally.store(slots, Fold::start(job, slots)); });
}

template <class Fold, bool kPacked>
__global__ void __launch_bounds__(kThreads, resident_blocks(kPacked))
    fold_items(const __grid_constant__ Job job, const Tally<typename Fold::Slot> tally,
               const Walk walk) {
  __shared__ SlotCache<typename Fold::Slot> cache;
  const Mode mode = Fold::mode(job);
  cache.clear(mode);
  for_all_groups<kPacked>(walk, [&](const Group<kPacked>& items) {
    auto updates = Fold::terms(job, tally, items);
    if (!items.along_inner) updates.join_in_warp(mode);
    cache.update(mode, updates, tally.data);
  });
  cache.flush(mode, tally.data);
}

template <class Step, bool kPacked, class A>
__global__ void __launch_bounds__(kThreads)
    write_result(const __grid_constant__ Job job, const State<A> state, const Walk walk) {
  for_all_groups<kPacked>(walk, [&](const Group<kPacked>& group) { Step::run(job, state, group); });
}

template <class A, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBackward ? 3 : 4)
    run_in_shared_memory(const __grid_constant__ Job job, const Walk slots, const Walk items,
                         int64_t outers_per_block) {
  __shared__ __align__(16) char memory[kSharedBytes];
  const Problem& problem = job.problem;
  const int64_t first = blockIdx.x * outers_per_block;
  const int64_t end =
      first + outers_per_block < problem.outers ? first + outers_per_block : problem.outers;
  const int64_t values = job.has_values ? outers_per_block * problem.slots * problem.inners : 0;
  const State<A> state{
      tally_over(problem, reinterpret_cast<A*>(memory), first),
      tally_over(problem, reinterpret_cast<Count*>(memory + values * sizeof(A)), first)};

  const auto for_own = [&](const Walk& walk, const auto& body) {
    for_groups<false>(walk, first * walk.per_outer(), end * walk.per_outer(), kThreads, body);
  };
  const auto fold = [&](auto how, const auto& tally) {
    using Fold = decltype(how);
    for_own(slots, [&](const Group<false>& group) { tally.store(group, Fold::start(job, group)); });
    __syncthreads();
    for_own(items, [&](const Group<false>& group) {
      auto updates = Fold::terms(job, tally, group);
      if (!group.along_inner) updates.join_in_warp(Fold::mode(job));
      updates.apply(Fold::mode(job), tally.data);
    });
  };
  if (job.has_values) fold(ValueFold<A>{}, state.values);
  if (job.has_counts) fold(CountFold<A>{}, state.counts);
  __syncthreads();

  const auto write = [&](auto step, const Walk& walk) {
    for_own(walk, [&](const Group<false>& group) { decltype(step)::run(job, state, group); });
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
  constexpr int64_t kBlockWork = 4096;  // elements
  const Problem& problem = job.problem;
  const int64_t bytes = (job.has_values ? sizeof(A) : 0) + (job.has_counts ? sizeof(Count) : 0);
  const int64_t work = std::max(problem.slots, problem.positions) * problem.inners;
  const bool spreads = !problem.moves_rows() && 2 * problem.outers >= context.multiprocessors;
  if (bytes == 0 || (work > kBlockWork && !spreads)) return 0;
  return std::min({kSharedBytes / (bytes * problem.slots * problem.inners),
                   ceil_div(kBlockWork, work), ceil_div(problem.outers, context.multiprocessors)});
}

Walk slot_walk(const Problem& problem) {
  return {problem.outers, problem.slots, problem.inners, problem.inners};
}

// Items go in slabs whose slots stay in the L2 cache.
Walk item_walk(const Problem& problem) {
  constexpr int64_t kCachedSlots = 1 << 20;
  const int64_t slab =
      problem.moves_rows()
          ? problem.inners
          : std::max<int64_t>(std::bit_floor<uint64_t>(kCachedSlots / problem.slots), 32);
  return {problem.outers, problem.positions, problem.inners, slab};
}

// Atomics that miss the L2 cache cost more than reading the items a few times, for a range of slots
// each. This serves where slabs cannot.
int64_t fold_passes(const Problem& problem, int64_t slot_bytes) {
  constexpr int64_t kCachedBytes = 16 << 20;
  const int64_t passes = ceil_div(problem.slots * slot_bytes, kCachedBytes);
  const bool pays = problem.inners == 1 && problem.positions > 2 * problem.slots;
  return pays && passes <= 6 ? passes : 1;
}

bool is_packed(const Job& job) {
  const Problem& problem = job.problem;
  const auto packs = [](const View& view) {
    if (view.data == nullptr) return true;
    const int64_t bytes = view.dtype == ScalarType::Float ? 4 : 2;
    const int64_t strides = view.middle_stride | view.outer_stride;
    return view.inner_stride == 1 && strides % kGroup == 0 &&
           reinterpret_cast<uintptr_t>(view.data) % (kGroup * bytes) == 0;
  };
  return problem.moves_rows() && problem.inners % kGroup == 0 && packs(problem.input) &&
         packs(problem.src) && packs(problem.output) && packs(job.gradients.output);
}

// Calls body(whether the job's groups are packed). Only the common dtypes get such kernels.
template <class A, class Body>
void dispatch_packed(const Job& job, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (is_packed(job)) return body(std::true_type{});
  }
  body(std::false_type{});
}

template <class A>
class GlobalSteps {
 public:
  GlobalSteps(const Job& job, SortedIndex sorted, Allocate allocate, const CudaContext& context)
      : job_(job),
        counting_(for_counts(job)),
        context_(context),
        values_(allocate, slots(job)),
        counts_(allocate, slots(counting_)) {
    if (job.has_values) {
      state_.values =
          tally_over(job.problem,
                     folds_in_output() ? static_cast<A*>(job.problem.output.data) : values_.get());
      start<ValueFold<A>>(job, state_.values);
      if (sorted.slots == nullptr) {
        fold<ValueFold<A>>(job, state_.values);
      } else if constexpr (std::is_floating_point_v<A>) {
        fold_in_order(job, sorted, state_.values.data, allocate, context);
      }
    }
    if (job.has_counts) {
      // Only a floating-point backward reads values here, so integers need no kernels of their own.
      using Counting = CountFold<std::conditional_t<std::is_integral_v<A>, float, A>>;
      state_.counts = tally_over(counting_.problem, counts_.get());
      start<Counting>(counting_, state_.counts);
      fold<Counting>(counting_, state_.counts);
      if (counting_.problem.inners < job.problem.inners) state_.counts.inner_stride = 0;
    }
  }

  bool folds_in_output() const { return !job_.backward && job_.problem.output.dtype == kDtype<A>; }

  template <class Step>
  void write(const Walk& walk) const {
    dispatch_packed<A>(job_, [&](auto packed) {
      start_kernel(write_result<Step, packed.value, A>, grid(walk), kThreads, context_, job_,
                   state_, walk);
    });
  }

 private:
  static int64_t slots(const Job& job) {
    return job.problem.outers * job.problem.slots * job.problem.inners;
  }

  // Where the elements of a row all count alike, one column stands for them.
  static Job for_counts(Job job) {
    if (job.problem.moves_rows() && !CountFold<A>::by_value(job)) job.problem.inners = 1;
    return job;
  }

  unsigned grid(const Walk& walk) const { return grid_size(walk.count(), kThreads, context_); }

  template <class Fold>
  void start(const Job& job, const Tally<typename Fold::Slot>& tally) const {
    const Walk walk = slot_walk(job.problem);
    dispatch_packed<A>(job, [&](auto packed) {
      start_kernel(start_slots<Fold, packed.value>, grid(walk), kThreads, context_, job, tally,
                   walk);
    });
  }

  // Blocks stay resident, so that each cache is flushed once.
  template <class Fold>
  void fold(Job job, const Tally<typename Fold::Slot>& tally) const {
    const Walk walk = item_walk(job.problem);
    const int64_t range =
        ceil_div(job.problem.slots, fold_passes(job.problem, sizeof(*tally.data)));
    for (job.first_slot = 0; job.first_slot < job.problem.slots; job.first_slot += range) {
      job.end_slot = job.first_slot + range;
      dispatch_packed<A>(job, [&](auto packed) {
        const unsigned blocks = resident_blocks(packed) * context_.multiprocessors;
        start_kernel(fold_items<Fold, packed.value>, std::min(grid(walk), blocks), kThreads,
                     context_, job, tally, walk);
      });
    }
  }

  Job job_, counting_;
  CudaContext context_;
  Scratch<A> values_;
  Scratch<Count> counts_;
  State<A> state_{};
};

template <class A, bool kBackward>
void run(const Job& job, SortedIndex sorted, Allocate allocate, const CudaContext& context) {
  const Problem& problem = job.problem;
  const Walk slots = slot_walk(problem);
  const Walk items = item_walk(problem);
  if (const int64_t outers = outers_per_block<A>(job, context); outers > 0 && !sorted.slots) {
    return start_kernel(run_in_shared_memory<A, kBackward>, ceil_div(problem.outers, outers),
                        kThreads, context, job, slots, items, outers);
  }

  const GlobalSteps<A> steps(job, sorted, allocate, context);
  if constexpr (kBackward) {
    if (job.gradients.input.data != nullptr) steps.template write<WriteInputGradient<A>>(slots);
    if (job.gradients.src.data != nullptr) steps.template write<WriteSrcGradient<A>>(items);
  } else if (job.has_counts || !steps.folds_in_output()) {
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
