// Loops and reductions over at::vec's registers, for any register width. The loss uses at::vec
// throughout, for its conversions and math functions.
#pragma once

#include <functional>

#include "cpu/convert.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

using cpu::load_widened, cpu::store_narrowed, cpu::Vec;

template <class A>
constexpr int64_t kLanes = Vec<A>::size();

// Calls body(first, size) for the whole steps in [0, count), and then for the rest.
template <int64_t kStep, class Body>
TE_HOST_DEVICE void for_each_step(int64_t count, const Body& body) {
  const int64_t whole = count / kStep * kStep;
  for (int64_t at = 0; at < whole; at += kStep) body(at, kStep);
  if (whole < count) body(whole, count % kStep);
}

// Reduces kCount registers at once: lane i of the result combines all lanes of source(i).
template <int kCount, int kFirst = 0, class Source, class Combine>
TE_HOST_DEVICE auto fold_each(const Source& source, const Combine& combine) {
  if constexpr (kCount == 1) {
    return source(kFirst);
  } else {
    const auto low = fold_each<kCount / 2, kFirst>(source, combine);
    const auto high = fold_each<kCount / 2, kFirst + kCount / 2>(source, combine);
    const auto [even, odd] = at::vec::deinterleave2(low, high);
    return combine(even, odd);
  }
}

// The sum of all lanes of term(i), for i = 0, kLanes, ... below `count`.
template <class A, class Term>
TE_HOST_DEVICE A sum_registers(int64_t count, const Term& term) {
  Vec<A> sum(0);
  const auto pair = [&](int64_t at) { return term(at) + term(at + kLanes<A>); };
  int64_t at = 0;
  // Four terms at a time, as each addition to `sum` has to wait for the last.
  for (; at + 3 * kLanes<A> < count; at += 4 * kLanes<A>)
    sum += pair(at) + pair(at + 2 * kLanes<A>);
  for (; at < count; at += kLanes<A>) sum += term(at);
#pragma GCC unroll 4
  for (int64_t left = kLanes<A>; left > 1; left /= 2) {
    const auto [even, odd] = at::vec::deinterleave2(sum, sum);
    sum = even + odd;
  }
  A lanes[kLanes<A>];
  sum.store(lanes);
  return lanes[0];
}

// Both are padded with zeros to whole registers.
template <class A>
TE_HOST_DEVICE A dot(const A* a, const A* b, int64_t count) {
  return sum_registers<A>(
      count, [&](int64_t at) { return Vec<A>::loadu(a + at) * Vec<A>::loadu(b + at); });
}

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
