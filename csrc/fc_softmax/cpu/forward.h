// The CPU's forward sweep: an online softmax, which gives each row's RowStats, and for topk its
// best logits. For target_rank it only reads the targets' logits, or counts.
//
// A worker holds the running statistics of its rows, as one array per field. If the classes are the
// outer axis, each worker has seen only its own, and the workers' statistics are merged at the end.
#pragma once

#include "fc_softmax/cpu/best.h"
#include "fc_softmax/cpu/worker.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

template <class Gemm>
class ForwardWorker : public Worker<Gemm, ForwardWorker<Gemm>> {
  using Base = Worker<Gemm, ForwardWorker>;
  using A = typename Gemm::Acc;
  using V = Vec<A>;
  using Base::exclude, Base::row_at, Base::width;
  using Base::formula_, Base::kept_, Base::plan_, Base::problem_;
  friend Base;

 public:
  ForwardWorker(const Shared<Gemm>& shared, int64_t index, const CpuForward& sweep)
      : Base(shared, index),
        sweep_(sweep),
        row_capacity_(round_up(plan_.rows.held(), kLanes<A>)),
        max_(shared.scratch.template take<A>(kRunningStats * row_capacity_)),
        exp_sum_(max_ + row_capacity_),
        gap_sum_(exp_sum_ + row_capacity_),
        weight_sum_(gap_sum_ + row_capacity_),
        entropy_sum_(weight_sum_ + row_capacity_),
        above_(shared.scratch.template take_if<int64_t>(sweep.counts != nullptr, row_capacity_)),
        best_(row_capacity_, sweep.best_count, sweep.class_count, shared.scratch) {}

  // Writes the results for these rows, over the classes of all the given workers.
  void finish(Range rows, std::span<const ForwardWorker> workers) {
    const int64_t count = sweep_.best_count;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t at = row - first_row_;
      RowStats<A> merged = running(at);
      int64_t above = above_ != nullptr ? above_[at] : 0;
      for (const ForwardWorker& worker : workers) {
        if (&worker == this) continue;
        merged.merge(worker.running(at));
        if (count > 0) best_.absorb(at, worker.best_);
        if (above_ != nullptr) above += worker.above_[at];
      }
      if (above_ != nullptr) sweep_.counts[problem_.source_row(row)] = above;
      RowStats<A>& stats = stats_of(row);
      merged.target = stats.target;
      merged.target_without_margin = stats.target_without_margin;
      stats = merged;
      if (count == 0) continue;
      const int64_t first = problem_.source_row(row) * count;
      best_.write(at, static_cast<A*>(sweep_.best_logits) + first, sweep_.best_columns + first);
    }
  }

 private:
  RowStats<A>& stats_of(int64_t row) const {
    return static_cast<RowStats<A>*>(sweep_.stats)[problem_.source_row(row)];
  }

  RowStats<A> running(int64_t at) const {
    return {max_[at], exp_sum_[at], gap_sum_[at], weight_sum_[at], entropy_sum_[at]};
  }

  void begin(Tile tile) {
    this->outer_vectors().load(this->outer_block_);
    if (tile.classes.begin != this->share_.classes.begin) return;
    first_row_ = tile.rows.begin;
    std::fill_n(max_, row_capacity_, kLowest<A>);
    std::fill_n(exp_sum_, (kRunningStats - 1) * row_capacity_, A(0));
    if (above_ != nullptr) std::fill_n(above_, row_capacity_, 0);
    best_.clear(row_capacity_);
  }

  void visit(Tile tile) {
    this->prefetch_next_block(tile, 1);
    this->prefetch_kept(tile);
    this->make_logits(tile);
    if (problem_.compares_targets && above_ == nullptr) return read_targets(tile);
    exclude(tile, kMasked<A>);
    if (above_ != nullptr) return count_above(tile);
    for (const ListedEntry& entry : this->listed_) {
      static_cast<A*>(problem_.listed_values)[entry.slot] = this->target_logit_of(entry).value;
    }
    for (const Entry target : this->targets()) {
      const TargetLogit<A> logit = this->target_logit_of(target);
      stats_of(target.row).target = logit.value;
      stats_of(target.row).target_without_margin = logit.without_margin;
    }
    for (int64_t first = tile.rows.begin; first < tile.rows.end; first += kLanes<A>) {
      add_exponentials({tile.rows.block_at(first, kLanes<A>), tile.classes},
                       row_at(first - tile.rows.begin));
    }
    if (formula_.label_smoothing != 0) add_gaps(tile);
  }

  void end() {
    if (plan_.rows.is_outer) finish(this->outer_block_, {});
  }

  void read_targets(Tile tile) {
    for (const Entry target : this->targets()) {
      stats_of(target.row).target = this->value_at(tile, target);
    }
  }

  void count_above(Tile tile) {
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const V threshold(static_cast<const A*>(sweep_.thresholds)[problem_.source_row(row)]);
      const A* logits = row_at(row - tile.rows.begin);
      above_[row - first_row_] += static_cast<int64_t>(sum_registers<A>(
          width(tile), [&](int64_t i) { return V::loadu(logits + i).gt(threshold); }));
    }
  }

  // Label smoothing's sums, once the maxima include the tile.
  void add_gaps(Tile tile) {
    const int64_t end = width(tile);
    typename Base::ClassValues weights(sweep_.class_weight, tile.classes, 1);
    for (int64_t i = 0; i < end; ++i) weights.padded[i] *= kWeightScale<A>;
    const A all_weights = sum_registers<A>(end, [&](int64_t i) { return weights.at(i); });
    // Targets and padding become +inf, so that their gaps clamp to zero. The tile stays that way.
    exclude(tile, -kMasked<A>);
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const int64_t at = row - first_row_;
      const V max(max_[at]);
      const A* logits = row_at(row - tile.rows.begin);
      gap_sum_[at] += sum_registers<A>(end, [&](int64_t i) {
        return weights.at(i) * at::vec::clamp_min(max - V::loadu(logits + i), V(0));
      });
      const int64_t target = problem_.columns[row] - tile.classes.begin;
      const bool has_target = target >= 0 && target < tile.classes.size();
      weight_sum_[at] += has_target ? all_weights - weights.padded[target] : all_weights;
    }
  }

  // Updates max_, exp_sum_ and entropy_sum_, rescales gap_sum_, offers topk its candidates, and
  // keeps the exponentials if there is room. It takes up to kLanes rows of a [rows, classes] tile.
  // Lanes run along the classes while a row is reduced, and then along the rows for their running
  // values.
  void add_exponentials(Tile part, const A* logits) {
    const int64_t rows = part.rows.size();
    const int64_t end = width(part);
    const int64_t stride = plan_.tile_stride;
    const int64_t at = part.rows.begin - first_row_;
    // A NaN may get lost among the maxima; the sum of exponentials keeps it.
    const auto larger = [](V a, V b) { return at::vec::clamp_min(a, b); };
    const auto by_row = [&](int row) { return by_row_[row]; };
    for (int64_t row = 0; row < rows; ++row) {
      const A* values = logits + row * stride;
      V largest = V::loadu(values);
      for (int64_t i = kLanes<A>; i < end; i += kLanes<A>) {
        largest = larger(V::loadu(values + i), largest);
      }
      by_row_[row] = largest;
    }
    const V part_max = fold_each<kLanes<A>>(by_row, larger);
    if (sweep_.best_count > 0) offer_best(part, logits, part_max);
    const V before = V::loadu(max_ + at);
    const V after = larger(part_max, before);
    if (formula_.label_smoothing != 0) {
      A maxima[kLanes<A>];
      after.store(maxima);
      for (int64_t row = 0; row < rows; ++row) {
        gap_sum_[at + row] = running(at + row).gap_sum_at_max(maxima[row]);
      }
    }
    after.store(max_ + at);

    const V decay = exp_of(before - after);
    const V decayed = V::loadu(exp_sum_ + at) * decay;
    const auto kept = kept_.at(part);
    if (kept.exponentials != nullptr) after.store(kept.maxima, rows);
    sum_exponentials(part, logits, kept);
    (decayed + fold_each<kLanes<A>>(by_row, std::plus())).store(exp_sum_ + at);
    if (!formula_.entropy) return;
    const V added = fold_each<kLanes<A>>([&](int row) { return entropies_[row]; }, std::plus());
    (V::loadu(entropy_sum_ + at) * decay + decayed * gap_of(after, before) + added)
        .store(entropy_sum_ + at);
  }

  // Fills by_row_ and entropies_, and keeps what backward needs.
  void sum_exponentials(Tile part, const A* logits, const KeptTile<Gemm>& kept) {
    const int64_t end = width(part);
    // term(place in the kept tile, column, logit, maximum, entropy's sums) gives an exponential.
    const auto sum_rows = [&](const auto& term) {
      for (int64_t row = 0; row < part.rows.size(); ++row) {
        const V max(max_[part.rows.begin - first_row_ + row]);
        const A* values = logits + row * plan_.tile_stride;
        const int64_t first = row * plan_.classes.block;
        V sum(0);
        V entropy(0);
#pragma GCC unroll 4
        for (int64_t i = 0; i < end; i += kLanes<A>) {
          sum += term(first + i, i, V::loadu(values + i), max, entropy);
        }
        by_row_[row] = sum;
        entropies_[row] = entropy;
      }
    };
    const auto keep = [cap = A(formula_.softcap), to = kept.exponentials](int64_t place, V logit,
                                                                          V exponential) {
      // The slope at a masked logit would be infinite.
      const V slope = cap != 0 ? at::vec::clamp_min(softcap_slope(logit, V(cap)), V(0)) : V(1);
      if (to != nullptr) store_narrowed(cap != 0 ? exponential * slope : exponential, to + place);
      return exponential;
    };
    if (keeps_logits(formula_)) {
      const typename Base::ClassValues correction(problem_.correction, part.classes, 1);
      sum_rows([&, to = kept.logits()](int64_t place, int64_t i, V logit, V max, V& entropy) {
        if (to != nullptr) store_narrowed(logit - max, to + place);
        const V exponential = exp_of(logit - max) * correction.at(i);
        entropy = at::vec::fmadd(exponential, gap_of(max, logit), entropy);
        return exponential;
      });
    } else if (problem_.correction != nullptr) {
      const typename Base::ClassValues correction(problem_.correction, part.classes, 1);
      sum_rows([&, keep](int64_t place, int64_t i, V logit, V max, V& /*entropy*/) {
        return keep(place, logit, exp_of(logit - max) * correction.at(i));
      });
    } else {
      sum_rows([keep](int64_t place, int64_t /*i*/, V logit, V max, V& /*entropy*/) {
        return keep(place, logit, exp_of(logit - max));
      });
    }
  }

  void offer_best(Tile part, const A* logits, V part_max) {
    A maxima[kLanes<A>];
    part_max.store(maxima);
    for (int64_t i = 0; i < part.rows.size(); ++i) {
      const int64_t row = part.rows.begin - first_row_ + i;
      if (!best_.wants(row, maxima[i])) continue;
      best_.offer(row, logits + i * plan_.tile_stride, part.classes.size(), part.classes.begin);
    }
  }

  const CpuForward& sweep_;
  int64_t row_capacity_;   // the rows that the arrays have room for
  int64_t first_row_ = 0;  // the first row of those that the arrays hold
  A* max_;
  A* exp_sum_;
  A* gap_sum_;
  A* weight_sum_;
  A* entropy_sum_;
  int64_t* above_;  // only for target_rank
  BestLists<A> best_;
  V by_row_[kLanes<A>] = {};  // each row's partial maxima or sums, before fold_each()
  V entropies_[kLanes<A>] = {};
};

template <class Gemm>
void sweep_forward(const CpuForward& sweep) {
  Scratch scratch;
  const Problem problem(sweep, scratch);
  if (problem.row_count == 0) return;
  const Plan<Gemm> plan(problem, Phase::Forward);
  KeptHeader{plan.classes.block, sizeof(typename Gemm::Value)}.write(problem);
  const Shared<Gemm> shared(plan, {.a = true}, {.b_transposed = true}, scratch);
  const auto workers = ForwardWorker<Gemm>::run_all(shared, sweep);
  if (plan.rows.is_outer) return;
  // Each worker finishes some rows, with its own scratch for their lists.
  const int64_t worth_threads = sweep.best_count > 0
                                    ? kMergedCandidatesPerThread / (sweep.best_count + 8)
                                    : kMergedRowsPerThread;
  const int64_t parts = plan.rows.count > worth_threads ? plan.workers : 1;
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    workers[begin].finish({plan.rows.count * begin / parts, plan.rows.count * end / parts},
                          workers);
  });
}

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
