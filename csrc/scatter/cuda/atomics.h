// Merges values into slots that other threads update too, without slowing to one update at a time
// when most of them name the same slot.
#pragma once

#include <bit>

#include "scatter/cuda/groups.h"

namespace torch_ext::scattering {
namespace {

// The integers of S's size that CUDA's atomics take.
template <class S>
using Signed = std::conditional_t<sizeof(S) == 4, int, long long>;
template <class S>
using Unsigned = std::make_unsigned_t<Signed<S>>;

// Floats are compared by their bits. This gives a NaN the bits that beat every number.
template <class S>
__device__ __forceinline__ S comparable(Mode mode, S value) {
  if (!is_extreme(mode) || !is_nan(value)) return value;
  return std::bit_cast<S>(~Unsigned<S>{0} >> (mode == Mode::Max ? 1 : 0));
}

template <class S>
__device__ __forceinline__ void atomic_extreme(Mode mode, S* at, S value) {
  const auto bits = std::bit_cast<Signed<S>>(comparable(mode, value));
  const auto apply = [&](bool larger, auto operand) {
    auto* target = reinterpret_cast<decltype(operand)*>(at);
    larger ? atomicMax(target, operand) : atomicMin(target, operand);
  };
  if (std::is_same_v<S, Count>) {
    apply(true, static_cast<Unsigned<S>>(bits));
  } else if (std::is_integral_v<S> || bits >= 0) {
    apply(mode == Mode::Max, bits);
  } else {
    apply(mode != Mode::Max, static_cast<Unsigned<S>>(bits));
  }
}

template <class S>
__device__ __forceinline__ void atomic_merge(Mode mode, S* at, S value) {
  auto* bits = reinterpret_cast<Unsigned<S>*>(at);
  if (is_extreme(mode)) {
    atomic_extreme(mode, at, value);
  } else if (!std::is_same_v<S, Count> && mode == Mode::Prod) {
    Unsigned<S> seen = std::bit_cast<Unsigned<S>>(S{1});
    Unsigned<S> expected = 0;
    do {
      expected = seen;
      const S product = merge(Mode::Prod, std::bit_cast<S>(expected), value);
      seen = atomicCAS(bits, expected, std::bit_cast<Unsigned<S>>(product));
    } while (seen != expected);
  } else if constexpr (std::is_integral_v<S>) {
    atomicAdd(bits, static_cast<Unsigned<S>>(value));
  } else {
    atomicAdd(at, value);
  }
}

// What a group of items adds, and where.
template <class S>
struct Updates {
  Four<int64_t> offsets;
  Four<S> values;
  unsigned members;

  __device__ __forceinline__ bool has(int k) const { return (members >> k & 1) != 0; }

  // Where many lanes name the first lane's slot, leaves one update for all. The whole warp calls
  // it.
  __device__ __forceinline__ void join_in_warp(Mode mode) {
    const int64_t leader = __shfl_sync(kAllLanes, offsets[0], 0);
    unsigned joining = 0;
    TE_FOR_GROUP(k) joining |= offsets[k] == leader ? members & 1U << k : 0;
    const unsigned lanes = __ballot_sync(kAllLanes, joining != 0);
    if (__popc(lanes) < kFewestLanesToJoin) return;

    S value = identity<S>(mode);
    TE_FOR_GROUP(k) {
      if ((joining >> k & 1) != 0) value = merge(mode, value, values[k]);
    }
    value = warp_reduce(value, [mode](S a, S b) { return merge(mode, a, b); });
    members &= ~joining;
    if (threadIdx.x % kWarpSize != 0) return;
    values[0] = value;
    members |= 1;
  }

  __device__ __forceinline__ void apply(Mode mode, S* slots) const {
    TE_FOR_GROUP(k) {
      if (has(k)) atomic_merge(mode, slots + offsets[k], values[k]);
    }
  }

  // For global memory, which is quicker to update a run at a time.
  __device__ __forceinline__ void apply_run(Mode mode, S* slots) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    if constexpr (std::is_same_v<S, float>) {
      if (mode == Mode::Sum) {
        atomicAdd(reinterpret_cast<float4*>(slots + offsets[0]),
                  make_float4(values[0], values[1], values[2], values[3]));
        return;
      }
    }
#endif
    if (is_extreme(mode)) {
      // A slot only improves, so what loses to a stale value loses to the present one.
      const Four<S> seen = load_at<S>(slots, offsets, members);
      TE_FOR_GROUP(k) {
        if (mode == Mode::Max ? values[k] < seen[k] : values[k] > seen[k]) members &= ~(1U << k);
      }
    }
    apply(mode, slots);
  }
};

// A block's own copy of the first slots that it meets, in lines of four. Slots that are named often
// are met early, so their updates stay in shared memory until the block ends.
template <class S>
class SlotCache {
 public:
  __device__ __forceinline__ void clear(Mode mode) {
    for (unsigned entry = threadIdx.x; entry < kEntries; entry += blockDim.x) {
      lines_[entry] = kFree;
      TE_FOR_GROUP(k) values_[k][entry] = identity<S>(mode);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void update(Mode mode, Updates<S> updates, S* slots) {
    if (is_run(updates.offsets, updates.members) && updates.offsets[0] % kGroup == 0) {
      const int entry = find(updates.offsets[0]);
      if (entry < 0) return updates.apply_run(mode, slots);
      TE_FOR_GROUP(k) atomic_merge(mode, &values_[k][entry], updates.values[k]);
      return;
    }
    TE_FOR_GROUP(k) {
      const int entry = updates.has(k) ? find(updates.offsets[k]) : -1;
      if (entry < 0) continue;
      atomic_merge(mode, &values_[updates.offsets[k] & (kGroup - 1)][entry], updates.values[k]);
      updates.members &= ~(1U << k);
    }
    updates.apply(mode, slots);
  }

  __device__ __forceinline__ void flush(Mode mode, S* slots) {
    __syncthreads();
    for (unsigned at = threadIdx.x; at < kEntries * kGroup; at += blockDim.x) {
      const S value = values_[at % kGroup][at / kGroup];
      if (value == identity<S>(mode)) continue;
      atomic_merge(mode, slots + lines_[at / kGroup] * kGroup + at % kGroup, value);
    }
  }

 private:
  using Line = unsigned long long;
  static constexpr unsigned kEntries = 1024;
  static constexpr Line kFree = ~Line{0};

  // The entry that holds a slot, or -1.
  __device__ __forceinline__ int find(int64_t offset) {
    const Line line = static_cast<Line>(offset) / kGroup;
    const auto low = static_cast<unsigned>(line);
    const unsigned entry = (low + (low / kEntries * 0x9e3779b1U >> 22)) % kEntries;
    const Line owner = atomicCAS(&lines_[entry], kFree, line);
    return owner == line || owner == kFree ? static_cast<int>(entry) : -1;
  }

  Line lines_[kEntries];
  S values_[kGroup][kEntries];
};

}  // namespace
}  // namespace torch_ext::scattering
