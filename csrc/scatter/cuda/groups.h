// A CUDA thread works on a group of four neighbouring elements. Strides and stored dtypes are
// resolved once per group, and it moves in one access wherever its addresses allow.
#pragma once

#include "core/cuda_helpers.h"
#include "core/divider.h"
#include "scatter/cuda/tuning.h"
#include "scatter/math.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): k is a name being declared
#define TE_FOR_GROUP(k) _Pragma("unroll") for (int k = 0; k < kGroup; ++k)

namespace torch_ext::scattering {
namespace {

constexpr int kGroup = 4;
constexpr unsigned kWholeGroup = (1U << kGroup) - 1;

template <class T>
struct Four {
  T values[kGroup];

  __device__ __forceinline__ T& operator[](int k) { return values[k]; }
  __device__ __forceinline__ T operator[](int k) const { return values[k]; }
};

// With kVectorized, the host has made sure that whole rows move, and that in every tensor each
// group is whole, consecutive and aligned. That leaves a fraction of the instructions.
template <bool kIsVectorized>
struct Group {
  static constexpr bool kVectorized = kIsVectorized;

  int64_t outer, inner;
  Four<int64_t> middles;
  bool along_inner;  // else all four have the same inner
  unsigned members;  // a bit for each element that exists

  __device__ __forceinline__ bool has(int k) const { return (members >> k & 1) != 0; }

  template <class Predicate>
  __device__ __forceinline__ Group where(const Predicate& predicate) const {
    Group part = *this;
    TE_FOR_GROUP(k) part.members &= ~(predicate(k) ? 0 : 1U << k);
    return part;
  }

  __device__ __forceinline__ Four<int64_t> offsets(const View& view) const {
    const int64_t step = along_inner ? view.inner_stride : 0;
    const int64_t start = view.offset(outer, 0, inner);
    Four<int64_t> result;
    TE_FOR_GROUP(k) {
      result[k] = kVectorized ? start + middles[0] * view.middle_stride + k
                              : start + middles[k] * view.middle_stride + k * step;
    }
    return result;
  }
};

// Numbers the groups of [outers, middles, inners], by tiles that are `tile_width` inners wide.
class GroupGrid {
 public:
  GroupGrid(int64_t outers, int64_t middles, int64_t inners, int64_t tile_width)
      : middles_(middles),
        inners_(inners),
        columns_(ceil_div(std::min(tile_width, inners), kGroup)),
        rows_(inners > 1 ? middles : ceil_div(middles, kGroup)),
        tiles_(ceil_div(inners, columns_.divisor() * kGroup)),
        per_outer_(columns_.divisor() * rows_.divisor() * tiles_.divisor()),
        count_(outers * per_outer_) {}

  TE_HOST_DEVICE int64_t count() const { return count_; }
  TE_HOST_DEVICE int64_t per_outer() const { return per_outer_; }

  // A number from `end` on gives an empty group.
  template <bool kVectorized>
  __device__ __forceinline__ Group<kVectorized> group(int64_t number, int64_t end) const {
    Group<kVectorized> group;
    int64_t left = 0;
    group.along_inner = kVectorized || inners_ > 1;
    if (group.along_inner) {
      const auto column = columns_.divide(number);
      const auto row = rows_.divide(column.quotient);
      const auto tile =
          kVectorized ? Divider::Result{row.quotient, 0} : tiles_.divide(row.quotient);
      group.outer = tile.quotient;
      group.inner = (tile.remainder * columns_.divisor() + column.remainder) * kGroup;
      TE_FOR_GROUP(k) group.middles[k] = row.remainder;
      left = kVectorized ? kGroup : inners_ - group.inner;
    } else {
      const auto row = rows_.divide(number);
      group.outer = row.quotient;
      group.inner = 0;
      TE_FOR_GROUP(k) group.middles[k] = row.remainder * kGroup + k;
      left = middles_ - group.middles[0];
    }
    group.members = number >= end || left <= 0 ? 0
                    : left >= kGroup           ? kWholeGroup
                                               : (1U << left) - 1;
    return group;
  }

 private:
  int64_t middles_, inners_;
  Divider columns_, rows_, tiles_;
  int64_t per_outer_, count_;
};

template <class T>
struct alignas(sizeof(T) * kGroup < 16 ? sizeof(T) * kGroup : 16) Aligned {
  T values[kGroup];
};

__device__ __forceinline__ bool is_run(const Four<int64_t>& offsets, unsigned members) {
  bool run = members == kWholeGroup;
  TE_FOR_GROUP(k) run &= offsets[k] == offsets[0] + k;
  return run;
}

template <class T>
__device__ __forceinline__ bool is_aligned(const T* at) {
  return reinterpret_cast<uintptr_t>(at) % alignof(Aligned<T>) == 0;
}

// Elements that are no members read as zero, unless a vectorized group has other members.
template <class A, bool kVectorized = false, class T>
__device__ __forceinline__ Four<A> load_at(const T* data, const Four<int64_t>& offsets,
                                           unsigned members) {
  Aligned<T> stored{};
  if (kVectorized ? members != 0 : is_run(offsets, members) && is_aligned(data + offsets[0])) {
    stored = *reinterpret_cast<const Aligned<T>*>(data + offsets[0]);
  } else if (!kVectorized) {
    TE_FOR_GROUP(k) {
      if ((members >> k & 1) != 0) stored.values[k] = data[offsets[k]];
    }
  }
  Four<A> values;
  TE_FOR_GROUP(k) values[k] = static_cast<A>(stored.values[k]);
  return values;
}

template <class A, bool kVectorized>
__device__ __forceinline__ Four<A> load(const View& view, const Group<kVectorized>& group) {
  const Four<int64_t> offsets = group.offsets(view);
  Four<A> values;
  dispatch_stored<A>(view.dtype, [&](auto zero) {
    values = load_at<A, kVectorized>(static_cast<const decltype(zero)*>(view.data), offsets,
                                     group.members);
  });
  return values;
}

template <class A, bool kVectorized>
__device__ __forceinline__ void store(const View& view, const Group<kVectorized>& group,
                                      const Four<A>& values) {
  const Four<int64_t> offsets = group.offsets(view);
  dispatch_stored<A>(view.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* data = static_cast<T*>(view.data);
    Aligned<T> stored;
    TE_FOR_GROUP(k) stored.values[k] = static_cast<T>(values[k]);
    if (kVectorized ? group.members != 0
                    : is_run(offsets, group.members) && is_aligned(data + offsets[0])) {
      *reinterpret_cast<Aligned<T>*>(data + offsets[0]) = stored;
    } else if (!kVectorized) {
      TE_FOR_GROUP(k) {
        if (group.has(k)) data[offsets[k]] = stored.values[k];
      }
    }
  });
}

// The slots that a group of items names.
template <class G>
__device__ __forceinline__ G slots_of(const Problem& problem, const G& items) {
  const View& view = problem.index;
  const Four<int64_t> offsets = items.offsets(view);
  const bool same = G::kVectorized || (items.along_inner && view.inner_stride == 0);
  const unsigned members = same ? items.members & 1 : items.members;
  Four<int64_t> index;
  if (view.dtype == ScalarType::Long) {
    index = load_at<int64_t>(static_cast<const int64_t*>(view.data), offsets, members);
  } else {
    index = load_at<int64_t>(static_cast<const int32_t*>(view.data), offsets, members);
    if (view.dtype == ScalarType::UInt32) TE_FOR_GROUP(k) index[k] &= 0xffffffff;
  }

  G slots = items;
  bool index_in_range = true;
  TE_FOR_GROUP(k) {
    const int64_t slot = same ? index[0] : index[k];
    slots.middles[k] = slot < 0 ? slot + problem.slots : slot;
    index_in_range &=
        static_cast<uint64_t>(slots.middles[k]) < static_cast<uint64_t>(problem.slots);
  }
  CUDA_KERNEL_ASSERT(index_in_range && "scatter: an index is out of range for input along dim");
  if (!index_in_range) slots.members = 0;
  return slots;
}

}  // namespace
}  // namespace torch_ext::scattering
