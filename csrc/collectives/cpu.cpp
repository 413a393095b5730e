#include <algorithm>

#include "collectives/math.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"

namespace torch_ext {
namespace {

// Partial results of one block stay in the L1 cache.
constexpr int64_t kBlock = 1024;

template <Reduction reduction, class T>
__attribute__((noinline)) void combine_arrays(const T* first, const T* second, T* output,
                                              int64_t count) {
  // Products of narrow unsigned types would be formed in int, and overflow it.
  using Operand = std::conditional_t<std::is_unsigned_v<T> && reduction == Reduction::Prod,
                                     std::common_type_t<T, unsigned>, T>;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) output[i] = combine<reduction, Operand>(first[i], second[i]);
}

template <class T>
using CombineArrays = void (*)(const T*, const T*, T*, int64_t);

template <class T>
CombineArrays<T> select_combine(Reduction reduction) {
  CombineArrays<T> selected = nullptr;
  dispatch_combine(reduction, [&](auto constant) { selected = combine_arrays<constant(), T>; });
  return selected;
}

template <class T>
void reduce_ranks(const ReduceRanksArgs& args) {
  using Wide = Accumulator<T>;
  constexpr bool kWidens = !std::is_same_v<T, Wide>;
  const CombineArrays<Wide> combine_into = select_combine<Wide>(args.reduction);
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
      combine_into(so_far, read(rank, widened), rank + 1 == ranks ? result : partial, count);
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

template <class Signed>
void reduce_integers(const ReduceRanksArgs& args, bool is_signed) {
  using Unsigned = std::make_unsigned_t<Signed>;
  if (args.reduction == Reduction::Mean) {
    return is_signed ? integer_mean<Signed>(args) : integer_mean<Unsigned>(args);
  }
  // Unsigned sums and products wrap to the same bits as signed ones, and are defined to.
  const bool compares = args.reduction == Reduction::Max || args.reduction == Reduction::Min;
  return is_signed && compares ? reduce_ranks<Signed>(args) : reduce_ranks<Unsigned>(args);
}

}  // namespace

template <>
void cpu_kernel<kIsa>(const ReduceRanksArgs& args) {
  switch (args.dtype) {
    case ScalarType::Bool: {
      ReduceRanksArgs logical = args;
      const bool any = args.reduction == Reduction::Sum || args.reduction == Reduction::Max;
      logical.reduction = any ? Reduction::Max : Reduction::Min;
      return reduce_ranks<uint8_t>(logical);
    }
    case ScalarType::Char:
    case ScalarType::Byte:
      return reduce_integers<int8_t>(args, args.dtype == ScalarType::Char);
    case ScalarType::Short:
    case ScalarType::UInt16:
      return reduce_integers<int16_t>(args, args.dtype == ScalarType::Short);
    case ScalarType::Int:
    case ScalarType::UInt32:
      return reduce_integers<int32_t>(args, args.dtype == ScalarType::Int);
    case ScalarType::Long:
    case ScalarType::UInt64:
      return reduce_integers<int64_t>(args, args.dtype == ScalarType::Long);
    default:
      dispatch_floating(args.dtype, [&]<class T>(T) { reduce_ranks<T>(args); });
  }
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
