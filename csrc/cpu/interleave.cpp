#include "cpu/interleave.h"

#include <algorithm>

#include "cpu/transpose.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {
namespace {

// With three fields: the source of lane `at`, counting through three vectors of kCount lanes.
template <bool kDeinterleaves, int kCount>
constexpr int source_of_three(int at) {
  return kDeinterleaves ? at % kCount * 3 + at / kCount : at % 3 * kCount + at / 3;
}

// Result vector kResult of three. A shuffle takes two vectors, so this needs two shuffles.
template <bool kDeinterleaves, int kResult, class V, int kCount = kLanes<V>>
TE_INLINE inline V from_three(V a, V b, V c) {
  const V two = rearrange<kCount>(a, b, [](int lane) {
    const int source = source_of_three<kDeinterleaves, kCount>(kResult * kCount + lane);
    return source < 2 * kCount ? source : -1;
  });
  return rearrange<kCount>(two, c, [](int lane) {
    const int source = source_of_three<kDeinterleaves, kCount>(kResult * kCount + lane);
    return source < 2 * kCount ? lane : source - kCount;
  });
}

template <bool kDeinterleaves, int kFields, class Word, int kCount>
void interleave_rows(const Interleaving& shared) {
  using V = Vector<Word, kCount>;
  Interleaving::Rows records = shared.records;
  Interleaving::Rows fields[kFields];
  std::copy_n(shared.fields, kFields, fields);
  const int64_t last = (shared.length - kCount) * sizeof(Word);
  for (int64_t row = 0, rows = shared.rows; row < rows; ++row) {
    // The last step overlaps the one before it.
    for (int64_t next = 0; next < last + int64_t{sizeof(V)}; next += sizeof(V)) {
      const int64_t at = std::min(next, last);
      const auto address = [&](bool of_records, int index) TE_INLINE {
        return of_records ? records.data + row * records.step + at * kFields + index * sizeof(V)
                          : fields[index].data + row * fields[index].step + at;
      };
      V vectors[kFields];
#pragma GCC unroll 8
      for (int index = 0; index < kFields; ++index) {
        vectors[index] = load<V>(address(kDeinterleaves, index));
      }
      if constexpr (kFields == 3) {
        const V a = vectors[0], b = vectors[1], c = vectors[2];
        vectors[0] = from_three<kDeinterleaves, 0>(a, b, c);
        vectors[1] = from_three<kDeinterleaves, 1>(a, b, c);
        vectors[2] = from_three<kDeinterleaves, 2>(a, b, c);
      } else {
        interleave_all<kDeinterleaves>(vectors);
      }
#pragma GCC unroll 8
      for (int index = 0; index < kFields; ++index) {
        if (kDeinterleaves && fields[index].data == nullptr) continue;
        store(address(!kDeinterleaves, index), vectors[index]);
      }
    }
  }
}

// It takes the widest vectors that fit in a row of one field.
template <bool kDeinterleaves, class Word, int kCount = kPermutedLanes<Word>>
InterleaveKernel find_kernel(int64_t fields, int64_t length) {
  if constexpr (kCount < 2 || kCount * sizeof(Word) < 4) {
    return nullptr;
  } else {
    if (length < kCount) return find_kernel<kDeinterleaves, Word, kCount / 2>(fields, length);
    if (fields == 2) return interleave_rows<kDeinterleaves, 2, Word, kCount>;
    if constexpr (kCount >= 4 || sizeof(Word) == 8) {
      if (fields == 3) return interleave_rows<kDeinterleaves, 3, Word, kCount>;
      if (fields == 4) return interleave_rows<kDeinterleaves, 4, Word, kCount>;
    }
    if constexpr (kCount >= 8 || kCount == kPermutedLanes<Word>) {
      if (fields == 8) return interleave_rows<kDeinterleaves, 8, Word, kCount>;
    }
    return nullptr;
  }
}

}  // namespace

InterleaveKernel find_interleave_kernel(bool deinterleaves, int64_t fields, int64_t length,
                                        int element_bytes) {
  InterleaveKernel kernel = nullptr;
  dispatch_word(element_bytes, [&]<class Word>(Word) {
    kernel = (deinterleaves ? find_kernel<true, Word> : find_kernel<false, Word>)(fields, length);
  });
  return kernel;
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY
