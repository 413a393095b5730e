// The CPU's forward sweep: each row's statistics, and for topk its best logits.
#pragma once

#include "fc_softmax/cpu/best.h"
#include "fc_softmax/cpu/worker.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

template <class Products>
class ForwardWorker : public Worker<Products, ForwardWorker<Products>> {
  using Base = Worker<Products, ForwardWorker>;
  using A = typename Products::Acc;
  using V = Vec<A>;
  using Base::exclude, Base::row_at, Base::width;
  using Base::formula_, Base::plan_;
  friend Base;

 public:
  ForwardWorker(const Shared<Products>& shared, int64_t index, const TileForward& sweep)
      : Base(shared, index),
        sweep_(sweep),
        held_(round_up(plan_.rows.held(), kLanes<A>)),
        max_(shared.scratch.template take<A>(kRunningStats * held_)),
        exp_sum_(max_ + held_),
        gap_sum_(exp_sum_ + held_),
        weight_sum_(gap_sum_ + held_),
        best_(held_, sweep.best_count, sweep.classes, shared.scratch) {}

  // Writes the results for these rows, over the classes of all the given workers.
  void finish(Range rows, std::span<const ForwardWorker> workers) {
    const int64_t count = sweep_.best_count;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t at = row - origin_;
      RowStats<A> merged = running(at);
      for (const ForwardWorker& worker : workers) {
        if (&worker == this) continue;
        merged.merge(worker.running(at));
        if (count > 0) best_.absorb(at, worker.best_);
      }
      RowStats<A>& stats = stats_of(row);
      merged.target = stats.target;
      merged.target_without_margin = stats.target_without_margin;
      stats = merged;
      if (count == 0) continue;
      const int64_t first = plan_.source_row(row) * count;
      best_.write(at, static_cast<A*>(sweep_.best_logits) + first, sweep_.best_columns + first);
    }
  }

 private:
  RowStats<A>& stats_of(int64_t row) const {
    return static_cast<RowStats<A>*>(sweep_.stats)[plan_.source_row(row)];
  }

  RowStats<A> running(int64_t at) const {
    return {max_[at], exp_sum_[at], gap_sum_[at], weight_sum_[at]};
  }

  void begin(Block block) {
    this->long_vectors().load(this->piece_);
    if (block.classes.begin != this->share_.classes.begin) return;
    origin_ = block.rows.begin;
    std::fill_n(max_, held_, kLowest<A>);
    std::fill_n(exp_sum_, (kRunningStats - 1) * held_, A(0));
    best_.clear(held_);
  }

  void visit(Block block) {
    this->fetch_next_piece(block, 1);
    this->fetch_kept(block);
    this->make_logits(block);
    exclude(block, kMasked<A>);
    for (const auto target : this->targets()) {
      const TargetLogit<A> logit = this->measure(target);
      stats_of(target.row).target = logit.value;
      stats_of(target.row).target_without_margin = logit.without_margin;
    }
    for (int64_t first = block.rows.begin; first < block.rows.end; first += kLanes<A>) {
      add_exponentials({block.rows.piece_at(first, kLanes<A>), block.classes},
                       row_at(first - block.rows.begin));
    }
    if (formula_.label_smoothing != 0) add_gaps(block);
  }

  void end(Range piece) {
    if (plan_.rows.is_long) finish(piece, {});
  }

  // Label smoothing's sums, once the maxima include the block.
  void add_gaps(Block block) {
    const int64_t end = width(block);
    typename Base::ClassValues weights(sweep_.class_weight, block.classes, 1);
    for (int64_t i = 0; i < end; ++i) weights.padded[i] *= kWeightScale<A>;
    const A all_weights = sum_vectors<A>(end, [&](int64_t i) { return weights.at(i); });
    exclude(block, -kMasked<A>);  // whose gap is then clamped to zero
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      const int64_t at = row - origin_;
      const V max(max_[at]);
      const A* logits = row_at(row - block.rows.begin);
      gap_sum_[at] += sum_vectors<A>(end, [&](int64_t i) {
        return weights.at(i) * at::vec::clamp_min(max - V::loadu(logits + i), V(0));
      });
      const int64_t target = plan_.columns[row] - block.classes.begin;
      const bool has_target = target >= 0 && target < block.classes.size();
      weight_sum_[at] += has_target ? all_weights - weights.padded[target] : all_weights;
    }
  }

  // For up to kLanes rows, whose running values then make one vector.
  void add_exponentials(Block strip, const A* logits) {
    const int64_t rows = strip.rows.size();
    const int64_t end = width(strip);
    const int64_t pitch = plan_.block_pitch;
    const int64_t at = strip.rows.begin - origin_;
    // A NaN may get lost among the maxima; the sum of exponentials keeps it.
    const auto larger = [](V a, V b) { return at::vec::clamp_min(a, b); };
    const auto by_row = [&](int row) { return by_row_[row]; };
    for (int64_t row = 0; row < rows; ++row) {
      const A* values = logits + row * pitch;
      V largest = V::loadu(values);
      for (int64_t i = kLanes<A>; i < end; i += kLanes<A>) {
        largest = larger(V::loadu(values + i), largest);
      }
      by_row_[row] = largest;
    }
    const V strip_max = fold_each<kLanes<A>>(by_row, larger);
    if (sweep_.best_count > 0) offer_best(strip, logits, strip_max);
    const V before = V::loadu(max_ + at);
    const V after = larger(strip_max, before);
    if (formula_.label_smoothing != 0) {
      A maxima[kLanes<A>];
      after.store(maxima);
      for (int64_t row = 0; row < rows; ++row) {
        gap_sum_[at + row] = running(at + row).gap_sum_below(maxima[row]);
      }
    }
    after.store(max_ + at);

    const auto kept = plan_.kept(strip.rows.begin, strip.classes.begin);
    const auto sum_rows = [&](const auto& keep) {
      for (int64_t row = 0; row < rows; ++row) {
        const V max(max_[at + row]);
        const A* values = logits + row * pitch;
        V sum(0);
#pragma GCC unroll 4
        for (int64_t i = 0; i < end; i += kLanes<A>) {
          const V logit = V::loadu(values + i);
          const V exponential = exp_of(logit - max);
          sum += exponential;
          keep(row, i, logit, exponential);
        }
        by_row_[row] = sum;
      }
    };
    if (kept.exponentials == nullptr) {
      sum_rows([](int64_t, int64_t, V, V) {});
    } else {
      after.store(kept.maxima, rows);
      const A cap = A(formula_.softcap);
      sum_rows([cap, to = kept.exponentials, pitch = plan_.classes.piece](int64_t row, int64_t i,
                                                                          V logit, V exponential) {
        // The slope at a masked logit would be infinite.
        if (cap != 0) exponential *= at::vec::clamp_min(slope_of(logit, cap), V(0));
        store_narrowed(exponential, to + row * pitch + i);
      });
    }
    at::vec::fmadd(V::loadu(exp_sum_ + at), exp_of(before - after),
                   fold_each<kLanes<A>>(by_row, std::plus()))
        .store(exp_sum_ + at);
  }

  void offer_best(Block strip, const A* logits, V strip_max) {
    A maxima[kLanes<A>];
    strip_max.store(maxima);
    for (int64_t i = 0; i < strip.rows.size(); ++i) {
      const int64_t row = strip.rows.begin - origin_ + i;
      if (!best_.wants(row, maxima[i])) continue;
      best_.offer(row, logits + i * plan_.block_pitch, strip.classes.size(), strip.classes.begin);
    }
  }

  const TileForward& sweep_;
  int64_t held_;
  int64_t origin_ = 0;  // the first row of those that the arrays hold
  A* max_;
  A* exp_sum_;
  A* gap_sum_;
  A* weight_sum_;
  BestLists<A> best_;
  V by_row_[kLanes<A>] = {};
};

template <class Products>
void sweep_forward(const TileForward& sweep) {
  constexpr int64_t kBlockRows = 48;  // the block stays in the first-level cache
  Scratch scratch;
  const Plan<Products> plan(sweep, Phase::Forward, kBlockRows, scratch);
  if (plan.rows.count == 0) return;
  const Shared<Products> shared(plan, {.left = true}, {.values = true, .transposed = !plan.thin},
                                scratch);
  const auto workers = ForwardWorker<Products>::run_all(shared, sweep);
  if (plan.rows.is_long) return;
  // Each worker finishes some rows, with its own scratch for their lists.
  const int64_t worth_threads = sweep.best_count > 0 ? 1024 / (sweep.best_count + 8) : 512;
  const int64_t parts = plan.rows.count > worth_threads ? plan.workers : 1;
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    workers[begin].finish({plan.rows.count * begin / parts, plan.rows.count * end / parts},
                          workers);
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
