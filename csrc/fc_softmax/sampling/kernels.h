// Row kernels that draw a sample of classes, and find its log q correction. Their work grows with
// the sample and the batch, and not with the shard.
#pragma once

#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

// How many steps' batches held a class. It is halved after every kPeriod steps, which is caught up
// on when it is next read.
struct ClassCount {
  static constexpr int64_t kPeriod = 4096;
  int32_t count;
  int32_t period;  // in which it was written

  // Steps are numbered from 1.
  static TE_HOST_DEVICE int64_t period_of(int64_t step) { return (step - 1) / kPeriod; }
  static TE_HOST_DEVICE int64_t halve(int64_t value, int64_t times) {
    return times <= 0 ? value : times < 32 ? value >> times : 0;
  }

  // The count of a class that every step has held.
  static TE_HOST_DEVICE int64_t most(int64_t step) {
    const int64_t period = period_of(step);
    return step - period * kPeriod + kPeriod - 1 - halve(kPeriod - 1, period);
  }

  TE_HOST_DEVICE int64_t at(int64_t step) const { return halve(count, period_of(step) - period); }
};

// The batch's classes in this shard, and how many others join them.
struct SampleSizes {
  const int64_t* targets;   // [rows]: sorted local ids; other ranks' are `classes`
  const int64_t* distinct;  // [rows]: how many of the shard's classes occur up to here
  int64_t rows;
  int64_t classes;
  int64_t least;  // the sample has this size, unless the batch holds more classes

  TE_HOST_DEVICE int64_t in_batch() const { return rows > 0 ? distinct[rows - 1] : 0; }
  TE_HOST_DEVICE int64_t others() const { return classes - in_batch(); }
  TE_HOST_DEVICE int64_t drawn() const { return least > in_batch() ? least - in_batch() : 0; }
};

// Picks distinct numbers below `others`, in order and each with the same chance: one from each of
// `drawn` strata of nearly equal length. Those begin at a random offset, so the last wraps round.
class Strata {
 public:
  TE_HOST_DEVICE Strata(int64_t others, int64_t drawn, uint64_t seed)
      : others_(others), drawn_(drawn), seed_(seed) {
    if (drawn == 0) return;
    offset_ = static_cast<int64_t>(mix(seed) % others);
    wrapped_ = pick(drawn - 1) - others;
  }

  TE_HOST_DEVICE int64_t operator[](int64_t index) const {
    if (wrapped_ < 0) return pick(index);
    return index == 0 ? wrapped_ : pick(index - 1);
  }

  // SplitMix64's output function.
  static TE_HOST_DEVICE uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31);
  }

 private:
  TE_HOST_DEVICE int64_t pick(int64_t stratum) const {
    const int64_t begin = (stratum * others_ + offset_) / drawn_;
    const int64_t length = ((stratum + 1) * others_ + offset_) / drawn_ - begin;
    return begin + static_cast<int64_t>(mix(seed_ + (stratum + 1) * 0x9E3779B97F4A7C15U) % length);
  }

  int64_t others_;
  int64_t drawn_;
  uint64_t seed_;
  int64_t offset_ = 0;
  int64_t wrapped_ = -1;  // the last stratum's pick, if it lies past the end
};

// Writes the sorted sample, and `classes` into what is left of `capacity`. The first items take a
// row each, and the others kSpan places.
struct DrawSample : RowKernel {
  static constexpr bool kWarpPerItem = false;
  static constexpr int64_t kSpan = 16;
  static constexpr int64_t kSeedWords = 3;  // a random float has 24 random bits
  SampleSizes sizes;
  const uint32_t* seed_words;
  int64_t seed_word_count;
  int64_t rank;  // as the ranks' generators may be in step
  int64_t capacity;
  int64_t* sample;
  ClassCount* counts;  // null if the step is not to be counted
  const int64_t* step;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    uint64_t seed = rank;
    for (int64_t i = 0; i < seed_word_count; ++i) seed = Strata::mix(seed) + seed_words[i];
    const Strata picks(sizes.others(), sizes.drawn(), seed);
    if (item < sizes.rows) return place_target(item, picks);

    const int64_t first = (item - sizes.rows) * kSpan;
    int64_t row = 0;  // the first whose class lies above the pick
    for (int64_t index = first; index < first + kSpan && index < capacity; ++index) {
      if (index >= sizes.drawn() + sizes.in_batch()) sample[index] = sizes.classes;
      if (index >= sizes.drawn()) continue;
      const int64_t pick = picks[index];
      const auto is_below = [&](int64_t at) { return others_below(at) <= pick; };
      if (row < sizes.rows && is_below(row)) row = count_below(sizes.rows, is_below);
      const int64_t skipped = row > 0 ? sizes.distinct[row - 1] : 0;
      sample[index + skipped] = pick + skipped;
    }
  }

 private:
  // How many classes that the batch lacks lie below this row's. Other ranks' lie above all.
  TE_HOST_DEVICE int64_t others_below(int64_t row) const {
    return sizes.targets[row] - (sizes.distinct[row] - 1);
  }

  TE_ROW_FUNCTION void place_target(int64_t row, const Strata& picks) const {
    const int64_t earlier = row > 0 ? sizes.distinct[row - 1] : 0;
    if (sizes.distinct[row] == earlier) return;
    const int64_t id = sizes.targets[row];
    const auto is_below = [&](int64_t index) { return picks[index] < id - earlier; };
    sample[earlier + count_below(sizes.drawn(), is_below)] = id;
    if (counts == nullptr) return;
    counts[id] = {static_cast<int32_t>(counts[id].at(*step) + 1),
                  static_cast<int32_t>(ClassCount::period_of(*step))};
  }
};

// 1 / q for each class of the sample, where q is its chance of being in it: that of being in the
// batch, as counted so far, or else of being drawn.
struct CorrectSample : RowKernel {
  static constexpr bool kWarpPerItem = false;
  SampleSizes sizes;
  const int64_t* sample;
  const ClassCount* counts;
  const int64_t* step;
  void* correction;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t column) const {
    const int64_t id = sample[column];
    const int64_t count = id < sizes.classes ? counts[id].at(*step) : 0;
    const int64_t most = ClassCount::most(*step);
    const A seen = count >= most ? 1 : count > 0 ? A(count) / A(most) : 0;
    const A drawn = sizes.drawn() > 0 ? A(sizes.drawn()) / A(sizes.others()) : 0;
    const A chance = seen + (1 - seen) * drawn;
    static_cast<A*>(correction)[column] = chance > 0 ? 1 / chance : 1;
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_SAMPLING_KERNEL(APPLY) \
  APPLY(fc_softmax::DrawSample);           \
  APPLY(fc_softmax::CorrectSample)

namespace torch_ext {
TE_FOR_EACH_SAMPLING_KERNEL(TE_DECLARE_KERNEL);
}
