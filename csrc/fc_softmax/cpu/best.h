// Each row's largest logits, for topk. A worker has a list of candidates per row.
#pragma once

#include <array>
#include <bit>
#include <numeric>

#include "fc_softmax/cpu/kernels.h"
#include "fc_softmax/cpu/memory.h"
#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// Logits and their columns. Both arrays have room for whole registers past the end.
template <class A>
struct Candidates {
  A* logits;
  int64_t* columns;
  int64_t size;

  // Adds the chosen lanes. Their columns are `offset` more than those at `from`.
  TE_HOST_DEVICE void append(uint32_t chosen, Vec<A> values, const int64_t* from, int64_t offset) {
#ifdef CPU_CAPABILITY_AVX512
    if constexpr (std::is_same_v<A, float>) {
      _mm512_storeu_ps(logits + size, _mm512_maskz_compress_ps(chosen, values));
    } else {
      _mm512_storeu_pd(logits + size, _mm512_maskz_compress_pd(chosen, values));
    }
    for (int lane = 0; lane < kLanes<A>; lane += 8) {
      const uint8_t part = chosen >> lane;
      const auto ids = Vec<int64_t>::loadu(from + lane) + Vec<int64_t>(offset);
      _mm512_storeu_si512(columns + size, _mm512_maskz_compress_epi64(part, ids));
      size += std::popcount(part);
    }
#else
    A lanes[kLanes<A>];
    values.store(lanes);
    for (; chosen != 0; chosen &= chosen - 1, ++size) {
      logits[size] = lanes[std::countr_zero(chosen)];
      columns[size] = from[std::countr_zero(chosen)] + offset;
    }
#endif
  }
};

// A row's list takes every logit above its threshold. When it is full, the threshold rises to leave
// little more than the best `wanted`.
template <class A>
class BestLists {
  using V = Vec<A>;

 public:
  BestLists(int64_t rows, int64_t wanted, int64_t classes, Scratch& scratch)
      : wanted_(wanted),
        limit_(std::min(classes, 2 * wanted + kLanes<A>)),
        capacity_(wanted > 0 ? round_up(limit_, kLanes<A>) + 2 * kLanes<A> : 0),
        rows_(scratch.take_if<Row>(wanted > 0, rows)),
        logits_(scratch.take<A>(rows * capacity_)),
        columns_(scratch.take<int64_t>(rows * capacity_)),
        spare_(scratch.take<A>(capacity_)),
        order_(scratch.take<int64_t>(capacity_)),
        equals_(scratch.take<int64_t>(capacity_)) {}

  void clear(int64_t rows) {
    if (wanted_ > 0) std::fill_n(rows_, rows, Row{});
  }

  bool wants(int64_t row, A logit) const { return !(logit <= rows_[row].threshold); }

  // A tile's logits, padded to whole registers.
  void offer(int64_t row, const A* logits, int64_t count, int64_t first_column) {
    static constexpr auto kColumns = [] {
      std::array<int64_t, kMaxClassBlock> columns{};
      std::iota(columns.begin(), columns.end(), 0);
      return columns;
    }();
    add(row, logits, kColumns.data(), count, first_column);
  }

  void absorb(int64_t row, const BestLists& other) {
    const Candidates<A> list = other.list_of(row);
    add(row, list.logits, list.columns, list.size, 0);
  }

  // Best first.
  void write(int64_t row, A* logits, int64_t* columns) {
    Candidates<A> list = list_of(row);
    if (list.size > wanted_ + 2 * kLanes<A>) prune(list);
    sort(list);
    for (int64_t i = 0; i < wanted_; ++i) {
      logits[i] = list.logits[order_[i]];
      columns[i] = list.columns[order_[i]];
    }
  }

 private:
  static constexpr A kInfinity = std::numeric_limits<A>::infinity();

  struct Row {
    int64_t size = 0;
    A threshold = std::numeric_limits<A>::quiet_NaN();  // which every logit passes
  };

  Candidates<A> list_of(int64_t row) const {
    return {logits_ + row * capacity_, columns_ + row * capacity_, rows_[row].size};
  }

  // A bit for each of the first `count` lanes in which the comparison failed.
  static uint32_t failed(V comparison, int64_t count) {
    return comparison.zero_mask() & ((1U << std::min(count, kLanes<A>)) - 1);
  }

  void add(int64_t row, const A* logits, const int64_t* columns, int64_t count, int64_t offset) {
    Candidates<A> list = list_of(row);
    A threshold = rows_[row].threshold;
    for (int64_t at = 0; at < count; at += kLanes<A>) {
      const V values = V::loadu(logits + at);
      const uint32_t better = failed(values <= V(threshold), count - at);
      if (better == 0) continue;
      // NaN has no order, and comes first in PyTorch.
      list.append(better, V::blendv(V(kInfinity), values, values < V(kInfinity)), columns + at,
                  offset);
      if (list.size > limit_) threshold = prune(list);
    }
    rows_[row] = {list.size, threshold};
  }

  // For each of kLanes logits, how many of the list's are above it. It has no branch to mispredict,
  // so on short lists it ranks them more quickly than a sort does.
  template <bool kOrEqual>
  static auto count_above(const Candidates<A>& list, const A* logits) {
    using Count = at::vec::int_same_size_t<A>;
    const V own = V::loadu(logits);
    Vec<Count> counts(0);
    for (int64_t at = 0; at < list.size; ++at) {
      const V other(list.logits[at]);
      counts = counts - at::vec::cast<Count>(kOrEqual ? other >= own : other > own);  // true is -1
    }
    std::array<Count, kLanes<A>> result;
    counts.store(result.data());
    return result;
  }

  // Drops the logits below a cut that leaves at least `wanted`, and returns the cut. That is the
  // highest of a few sampled logits that will do, or, if it would leave too many, the exact one.
  A prune(Candidates<A>& list) {
    const int64_t size = list.size;
    A samples[kLanes<A>];
    for (int64_t i = 0; i < kLanes<A>; ++i) samples[i] = list.logits[i * size / kLanes<A>];
    const auto reached = count_above<true>(list, samples);
    A cut = -kInfinity;
    int64_t left = size;
    for (int64_t i = 0; i < kLanes<A>; ++i) {
      cut = std::max(cut, reached[i] >= wanted_ ? samples[i] : -kInfinity);
      left = std::min(left, reached[i] >= wanted_ ? reached[i] : size);
    }
    if (left > (wanted_ + 3 * limit_) / 4) {
      std::copy_n(list.logits, size, spare_);
      std::nth_element(spare_, spare_ + wanted_ - 1, spare_ + size, std::greater());
      cut = spare_[wanted_ - 1];
    }

    // Of the logits at the cut, only as many stay as are needed.
    int64_t ties = wanted_ - std::count_if(list.logits, list.logits + size,
                                           [&](A logit) { return logit > cut; });
    Candidates<A> kept{spare_, order_, 0};
    for (int64_t at = 0; at < size; at += kLanes<A>) {
      const V values = V::loadu(list.logits + at);
      uint32_t chosen = failed(values <= V(cut), size - at);
      for (uint32_t equal = failed(values != V(cut), size - at); ties > 0 && equal != 0; --ties) {
        chosen |= equal & -equal;
        equal &= equal - 1;
      }
      kept.append(chosen, values, list.columns + at, 0);
    }
    list.size = kept.size;
    std::copy_n(kept.logits, kept.size, list.logits);
    std::copy_n(kept.columns, kept.size, list.columns);
    return cut;
  }

  // Puts the list's places into order_, best first.
  void sort(const Candidates<A>& list) {
    if (list.size > 64 * kLanes<A>) {
      std::iota(order_, order_ + list.size, 0);
      std::sort(order_, order_ + list.size,
                [&](int64_t a, int64_t b) { return list.logits[a] > list.logits[b]; });
      return;
    }
    // A logit's place is the number of better ones, plus that of equal ones that were placed
    // before.
    for (int64_t at = 0; at < list.size; at += Vec<int64_t>::size())
      Vec<int64_t>(0).store(equals_ + at);
    for (int64_t first = 0; first < list.size; first += kLanes<A>) {
      const auto betters = count_above<false>(list, list.logits + first);
      for (int64_t i = 0, end = std::min(kLanes<A>, list.size - first); i < end; ++i) {
        order_[betters[i] + equals_[betters[i]]++] = first + i;
      }
    }
  }

  int64_t wanted_;
  int64_t limit_;
  int64_t capacity_;
  Row* rows_;
  A* logits_;
  int64_t* columns_;
  A* spare_;
  int64_t* order_;
  int64_t* equals_;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
