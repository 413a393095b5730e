#include <algorithm>

#include "collectives/math.h"
#include "core/specialise.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"

namespace torch_ext {
namespace {

// Partial results of one block stay in the L1 cache.
constexpr int64_t kBlock = 1024;

template <class T>
void combine_arrays(Reduction reduction, const T* first, const T* second, T* output,
                    int64_t count) {
  using enum Reduction;
  specialise<Sum, Prod, Max, Min>(reduction == Mean ? Sum : reduction, [&](auto how) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) output[i] = combine<how.value>(first[i], second[i]);
  });
}

template <class T>
void reduce_ranks(const ReduceRanksArgs& args) {
  using Wide = Accumulator<T>;
  constexpr bool kWidens = !std::is_same_v<T, Wide>;
  const size_t ranks = args.sources.size();
  alignas(64) Wide partial[kBlock];
  alignas(64) [[maybe_unused]] Wide widened[kBlock];

  for (int64_t start = 0; start < args.count; start += kBlock) {
    const int64_t count = std::min(kBlock, args.count - start);
    const auto read = [&](size_t rank, [[maybe_unused]] Wide* buffer) -> const Wide* {
      const T* source = static_cast<const T*>(args.sources[rank]) + start;
      if constexpr (kWidens) {
        cpu::convert(source, count, buffer);
        return buffer;
      } else {
        return source;
      }
    };
    T* output = static_cast<T*>(args.output) + start;
    Wide* result = partial;
    if constexpr (!kWidens) result = output;

    const Wide* so_far = read(0, partial);
    for (size_t rank = 1; rank < ranks; ++rank) {
      Wide* into = rank + 1 == ranks ? result : partial;
      combine_arrays(args.reduction, so_far, read(rank, widened), into, count);
      so_far = partial;
    }
    if constexpr (std::is_floating_point_v<Wide>) {
      if (args.reduction == Reduction::Mean) {
        for (int64_t i = 0; i < count; ++i) result[i] /= static_cast<Wide>(ranks);
      }
    }
    if constexpr (kWidens) cpu::convert(result, count, output);
  }
}

template <class T>
void integer_mean(const ReduceRanksArgs& args) {
  using Wide = std::conditional_t<sizeof(T) < 8, int64_t, __int128>;
  const auto ranks = static_cast<Wide>(args.sources.size());
  for (int64_t i = 0; i < args.count; ++i) {
    Wide sum = 0;
    for (const void* source : args.sources) sum += static_cast<const T*>(source)[i];
    static_cast<T*>(args.output)[i] = static_cast<T>((sum < 0 ? sum - (ranks - 1) : sum) / ranks);
  }
}

}  // namespace

template <>
void cpu_kernel<kIsa>(const ReduceRanksArgs& args) {
  if (args.dtype == ScalarType::Bool) {
    ReduceRanksArgs logical = args;
    const bool any = args.reduction == Reduction::Sum || args.reduction == Reduction::Max;
    logical.reduction = any ? Reduction::Max : Reduction::Min;
    return reduce_ranks<uint8_t>(logical);
  }
  dispatch_among<float, double, c10::BFloat16, c10::Half>(
      args.dtype, [&]<class T>(T) { reduce_ranks<T>(args); });
  dispatch_among<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>(
      args.dtype, [&]<class T>(T) {
        args.reduction == Reduction::Mean ? integer_mean<T>(args) : reduce_ranks<T>(args);
      });
}

template <>
void cpu_kernel<kIsa>(const RankGradientArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>(T) {
    const int64_t work = (2 * args.ranks + 1) * args.count * sizeof(T);
    cpu::parallel_for(args.count, work, [args](int64_t begin, int64_t end) {
      for (int64_t start = begin; start < end; start += kBlock) {
        rank_gradient<kBlock, T>(args, start, static_cast<int>(std::min(kBlock, end - start)));
      }
    });
  });
}

}  // namespace torch_ext
