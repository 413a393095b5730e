// A broadcast input's gradient, which is summed in three stages:
// 1. Lines add their terms to running sums, in the accumulator type and the shape of a tile.
// 2. Those are flushed to the totals of a block, in double. Each thread has its own.
// 3. Where several blocks add to the same element, their partial totals meet in scratch memory.
#pragma once

#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "minmax/cpu/lines.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

// The part of a tensor that a buffer holds at present.
struct BufferedRegion {
  bool covers(const void* other, const Tile& tile) const {
    return data == other && std::equal(extents.begin(), extents.begin() + tile.dims,
                                       tile.extents.begin(), std::greater_equal());
  }

  const void* data = nullptr;
  Extents extents;
};

// The extents of a tile, without the dimensions of a bit set.
inline Extents without(Extents extents, unsigned dims) {
  for (; dims != 0; dims &= dims - 1) extents[__builtin_ctz(dims)] = 1;
  return extents;
}

// Rounds to T. `to` may be `totals`.
template <class T>
void round_totals(void* to, const Total<T>* totals, int64_t count) {
  for_each_register<T>(0, count, [&](int64_t at, auto length) TE_INLINE {
    Accumulator<T> values[Register<T>::kCount] = {};
    for (int lane = 0; lane < length; ++lane) values[lane] = totals[at + lane];
    write<T>(to, at, Register<T>::template narrow<true>(load<typename Register<T>::Wide>(values)),
             length);
  });
}

// Adds each dense line of `sums` to one total. It reads up to a register past the last sum.
template <class Sum>
void add_lines_across_lanes(const LoopNest& loops, Total<Sum>* totals, const Sum* sums) {
  using Sums = Vector<Sum>;
  const int64_t last = (loops.axes[0].size - 1) / kLanes<Sums> * kLanes<Sums>;
  Sums in_line{};
  for (int lane = 0; last + lane < loops.axes[0].size; ++lane) in_line[lane] = 1;
  loops.for_each<1>(totals, sums, [=](Total<Sum>* total, const Sum* line) TE_INLINE {
    Sums sum = in_line != 0 ? load<Sums>(line + last) : Sums{};
    for (int64_t at = 0; at < last; at += kLanes<Sums>) sum += load<Sums>(line + at);
    *total += sum_lanes(sum);
  });
}

// `loops` go from `sums` to `totals`, whose stride is zero along the axes to be summed.
template <class Sum>
void add_to_totals(LoopNest loops, Total<Sum>* totals, const Sum* sums) {
  if (loops.axes[0].to == 0 && loops.axes[0].from == 1 && loops.axes[0].size > 3) {
    return add_lines_across_lanes(loops, totals, sums);
  }
  loops.prefer_long_line();
  const Axis axis = loops.axes[0];
  loops.for_each<1>(totals, sums, [=](Total<Sum>* line, const Sum* terms) TE_INLINE {
    if (axis.to == 0) {
      Total<Sum> total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t at = 0; at < axis.size; ++at) total += terms[at * axis.from];
      *line += total;
    } else {
#pragma omp simd
      for (int64_t at = 0; at < axis.size; ++at) line[at * axis.to] += terms[at * axis.from];
    }
  });
}

// Stage 3, and the gradient itself. All threads share it.
template <class T>
class SummedGradient {
 public:
  SummedGradient(const Plan& plan, const Grid& blocks, int side)
      : broadcast_(plan.operands[kFirstOutput + side].broadcast),
        block_(plan.block),
        gradient_(static_cast<T*>(plan.args.outputs[side])) {
    if (broadcast_ == 0) return;
    const int dims = plan.args.dims;
    totals_per_block = pack_strides(dims, block_.data(), broadcast_, total_strides.data());
    count_ = pack_strides(dims, plan.args.sizes, broadcast_, strides_.data());
    parts_ = pack_strides(dims, blocks.counts().data(), ~broadcast_, part_strides_.data());
    if (parts_ == 1) return;
    partials_ =
        static_cast<Total<T>*>(plan.args.allocate_scratch(parts_ * count_ * sizeof(Total<T>)));
  }

  // Overwrites `totals`.
  void put(const Tile& block, Total<T>* totals) const {
    if (broadcast_ == 0) return;
    const LoopNest loops = make_loops(block.dims, without(block.extents, broadcast_).data(),
                                      strides_.data(), total_strides.data());
    const int64_t offset = block.offset(strides_.data());
    if (parts_ == 1) {
      round_totals<T>(totals, totals, totals_per_block);
      return copy(loops, sizeof(T), gradient_ + offset, totals);
    }
    int64_t part = 0;
    for (int dim = 0; dim < block.dims; ++dim) {
      part += block.origin[dim] / block_[dim] * part_strides_[dim];
    }
    copy(loops, sizeof(Total<T>), partials_ + part * count_ + offset, totals);
  }

  // Adds up the partial totals, once put() has had every block.
  void finish() const {
    if (parts_ == 1) return;
    constexpr int64_t kChunk = 2048;  // totals, which stay in the L1 cache
    const auto add_chunks = [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kChunk; first < end * kChunk; first += kChunk) {
        const int64_t count = std::min(kChunk, count_ - first);
        Total<T>* totals = partials_ + first;
        const LoopNest other_parts{2, {{count, 1, 1}, {parts_ - 1, 0, count_}}};
        add_to_totals(other_parts, totals, totals + count_);
        round_totals<T>(gradient_ + first, totals, count);
      }
    };
    parallel_for(ceil_div(count_, kChunk), parts_ * count_ * sizeof(Total<T>), add_chunks);
  }

  int64_t totals_per_block = 0;
  Extents total_strides{};

 private:
  unsigned broadcast_;
  const Extents& block_;
  T* gradient_;
  Total<T>* partials_ = nullptr;
  int64_t count_ = 0, parts_ = 1;
  Extents strides_, part_strides_;
};

// Stages 1 and 2, for one thread and one gradient. It does nothing for one that is not summed.
template <class T>
class ThreadSums {
 public:
  ThreadSums(const Plan& plan, const SummedGradient<T>& gradient, int side)
      : operand_(plan.operands[kFirstOutput + side]), gradient_(gradient), dims_(plan.args.dims) {
    if (operand_.access != Access::kBuffered) return;
    sum_count_ = product(dims_, without(plan.tile, operand_.skipped).data());
    terms_per_tile_ = product(dims_, plan.tile.data()) / sum_count_;
    std::fill_n(sums_, sum_count_ + Register<T>::kCount, 0);
  }

  void begin_block() { std::fill_n(totals_, gradient_.totals_per_block, 0); }

  // Where a tile's lines add their terms. Its origin counts from the block's.
  void* target(const Tile& tile) {
    Total<T>* totals = totals_ + tile.offset(gradient_.total_strides.data());
    if (operand_.access != Access::kBuffered) return totals;
    if (terms_ >= kTermsPerFloatSum || !buffered_.covers(totals, tile)) {
      flush();
      buffered_ = {totals, tile.extents};
    }
    terms_ += terms_per_tile_;
    return sums_;
  }

  void end_block(const Tile& block) {
    flush();
    gradient_.put(block, totals_);
  }

 private:
  void flush() {
    if (terms_ == 0) return;
    const Extents extents = without(buffered_.extents, operand_.skipped);
    const LoopNest loops =
        make_loops(dims_, extents.data(), gradient_.total_strides.data(), operand_.strides.data());
    auto* totals =
        static_cast<Total<T>*>(const_cast<void*>(std::exchange(buffered_.data, nullptr)));
    add_to_totals(loops, totals, sums_);
    std::fill_n(sums_, sum_count_, 0);
    terms_ = 0;
  }

  const Operand& operand_;
  const SummedGradient<T>& gradient_;
  int dims_;
  int64_t sum_count_ = 0, terms_per_tile_ = 0, terms_ = 0;
  BufferedRegion buffered_;
  alignas(64) Accumulator<T> sums_[kBufferBytes / sizeof(Accumulator<T>) + Register<T>::kCount];
  alignas(64) Total<T> totals_[kTotalsPerBlock];
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
