#include "cpu/interleave.h"

#include <algorithm>

#include "cpu/transpose.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {
namespace {

// Where lane `at` of the results comes from, with the vectors of both sides laid end to end.
template <bool kUnweaves, int kCount>
constexpr int source_of_three(int at) {
  return kUnweaves ? at % kCount * 3 + at / kCount : at % 3 * kCount + at / 3;
}

template <bool kUnweaves, int kResult, class V, int kCount = kLanes<V>>
TE_INLINE inline V from_three(V a, V b, V c) {
  const V two = rearrange<kCount>(a, b, [](int lane) {
    const int source = source_of_three<kUnweaves, kCount>(kResult * kCount + lane);
    return source < 2 * kCount ? source : -1;
  });
  return rearrange<kCount>(two, c, [](int lane) {
    const int source = source_of_three<kUnweaves, kCount>(kResult * kCount + lane);
    return source < 2 * kCount ? lane : source - kCount;
  });
}

template <bool kUnweaves, int kStrands, class Word, int kCount>
void weave_rows(const Weave& shared) {
  using V = Vector<Word, kCount>;
  Weave::Rows woven = shared.woven;
  Weave::Rows strands[kStrands];
  std::copy_n(shared.strands, kStrands, strands);
  const int64_t rows_ahead = shared.rows_ahead;
  const int64_t last = (shared.length - kCount) * sizeof(Word);
  for (int64_t row = 0, rows = shared.rows; row < rows; ++row) {
    // The last step overlaps the one before it.
    for (int64_t next = 0; next < last + int64_t{sizeof(V)}; next += sizeof(V)) {
      const int64_t at = std::min(next, last);
      const auto address = [&](bool of_woven, int index) TE_INLINE {
        return of_woven ? woven.data + row * woven.step + at * kStrands + index * sizeof(V)
                        : strands[index].data + row * strands[index].step + at;
      };
      if (rows_ahead > 0) {
#pragma GCC unroll 8
        for (int index = 0; index < kStrands; ++index) {
          prefetch_ahead(address(true, index), rows_ahead * woven.step);
          prefetch_ahead(address(false, index), rows_ahead * strands[index].step);
        }
      }
      V vectors[kStrands];
#pragma GCC unroll 8
      for (int index = 0; index < kStrands; ++index) {
        vectors[index] = load<V>(address(kUnweaves, index));
      }
      if constexpr (kStrands == 3) {
        const V a = vectors[0], b = vectors[1], c = vectors[2];
        vectors[0] = from_three<kUnweaves, 0>(a, b, c);
        vectors[1] = from_three<kUnweaves, 1>(a, b, c);
        vectors[2] = from_three<kUnweaves, 2>(a, b, c);
      } else {
        kUnweaves ? deinterleave_all(vectors) : interleave_all(vectors);
      }
#pragma GCC unroll 8
      for (int index = 0; index < kStrands; ++index) {
        if (kUnweaves && strands[index].data == nullptr) continue;
        store(address(!kUnweaves, index), vectors[index]);
      }
    }
  }
}

// It takes the widest vectors that fit a strand.
template <bool kUnweaves, class Word, int kCount = kPermutedLanes<Word>>
WeaveKernel find_kernel(int64_t strands, int64_t length) {
  if constexpr (kCount < 2 || kCount * sizeof(Word) < 4) {
    return nullptr;
  } else {
    if (length < kCount) return find_kernel<kUnweaves, Word, kCount / 2>(strands, length);
    if (strands == 2) return weave_rows<kUnweaves, 2, Word, kCount>;
    if constexpr (kCount >= 4 || sizeof(Word) == 8) {
      if (strands == 3) return weave_rows<kUnweaves, 3, Word, kCount>;
      if (strands == 4) return weave_rows<kUnweaves, 4, Word, kCount>;
    }
    if constexpr (kCount >= 8 || kCount == kPermutedLanes<Word>) {
      if (strands == 8) return weave_rows<kUnweaves, 8, Word, kCount>;
    }
    return nullptr;
  }
}

}  // namespace

WeaveKernel find_weave_kernel(bool unweaves, int64_t strands, int64_t length, int element_bytes) {
  WeaveKernel kernel = nullptr;
  dispatch_word(element_bytes, [&]<class Word>(Word) {
    kernel = (unweaves ? find_kernel<true, Word> : find_kernel<false, Word>)(strands, length);
  });
  return kernel;
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY
