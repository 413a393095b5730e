// Copies where the inner axes are so short that several of their lines fit in a register, as with
// the corners of pairs of boxes. One AVX-512 permutation then moves them all.
#pragma once

#include <algorithm>

#include "cpu/copy.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

#ifdef __AVX512BW__

// Lanes have 16 bits, the narrowest that AVX-512 permutes. Bytes are widened to them.
template <class Word>
class Permutation {
 public:
  static constexpr int kLanesPerWord = std::max<int>(sizeof(Word) / 2, 1);
  static constexpr int kWords = 32 / kLanesPerWord;  // written at once, from twice as many

  // Axes are added from the innermost out.
  void repeat(Axis axis) {
    const Indices shift = Indices{} + static_cast<uint16_t>(axis.from * kLanesPerWord);
    const Indices back = kIota - static_cast<uint16_t>(axis.to * kLanesPerWord);
    __m512i copy = sources_;
    __mmask32 written = written_;
    uint64_t read = read_;
    for (int64_t step = 1; step < axis.size; ++step) {
      copy = _mm512_add_epi16(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(back), copy),
                              reinterpret_cast<__m512i>(shift));
      written <<= axis.to * kLanesPerWord;
      read <<= axis.from * kLanesPerWord;
      sources_ = _mm512_mask_mov_epi16(sources_, written, copy);
      written_ |= written;
      read_ |= read;
    }
  }

  TE_INLINE void operator()(Word* to, const Word* from) const {
    const auto half = [&](int index) TE_INLINE {
      const auto mask = static_cast<__mmask32>(read_ >> 32 * index);
      const Word* data = from + index * kWords;
      return sizeof(Word) == 1 ? _mm512_cvtepu8_epi16(_mm256_maskz_loadu_epi8(mask, data))
                               : _mm512_maskz_loadu_epi16(mask, data);
    };
    const __m512i result = _mm512_permutex2var_epi16(half(0), sources_, half(1));
    sizeof(Word) == 1 ? _mm256_mask_storeu_epi8(to, written_, _mm512_cvtepi16_epi8(result))
                      : _mm512_mask_storeu_epi16(to, written_, result);
  }

 private:
  using Indices = Vector<uint16_t>;
  static constexpr Indices kIota{0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

  __m512i sources_ = reinterpret_cast<__m512i>(kIota);
  __mmask32 written_ = (1U << kLanesPerWord) - 1;
  uint64_t read_ = written_;
};

// False, with nothing done, unless a step would move at least `least` elements.
template <class Word>
bool copy_by_permuting(LoopNest loops, Word* to, const Word* from, int64_t least) {
  constexpr int64_t kWords = Permutation<Word>::kWords;
  int64_t to_room = kWords - 1;
  int64_t from_room = 2 * kWords - 1;
  int64_t elements = 1;
  int cut = 0;  // the first axis that one step does not cover
  int64_t taken = 1;
  for (; cut < loops.count; ++cut) {
    const Axis axis = loops.axes[cut];
    taken = std::min(axis.size - 1, to_room / axis.to);
    if (axis.from > 0) taken = std::min(taken, from_room / axis.from);
    to_room -= taken * axis.to;
    from_room -= taken * axis.from;
    elements *= ++taken;
    if (taken < axis.size || cut + 1 == loops.count) break;
  }
  if (elements < least) return false;

  Permutation<Word> permutation;
  const Axis axis = loops.axes[cut];
  for (int inner = 0; inner < cut; ++inner) permutation.repeat(loops.axes[inner]);
  permutation.repeat({taken, axis.to, axis.from});
  LoopNest outer;
  for (int at = cut + 1; at < loops.count; ++at) outer.add(loops.axes[at]);
  const int64_t last = axis.size - taken;
  constexpr int64_t kAhead = kPrefetchedBytes / int64_t{sizeof(Word)};
  outer.for_each<0>(to, from, [=](Word* line, const Word* source) TE_INLINE {
    for (int64_t at = 0; at < last; at += taken) {
      __builtin_prefetch(source + at * axis.from + kAhead);
      permutation(line + at * axis.to, source + at * axis.from);
    }
    permutation(line + last * axis.to, source + last * axis.from);
  });
  return true;
}

#else

template <class Word>
bool copy_by_permuting(const LoopNest& /*loops*/, Word* /*to*/, const Word* /*from*/,
                       int64_t /*least*/) {
  return false;
}

#endif

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY
