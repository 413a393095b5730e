// The CPU's forward sweep. Each thread takes a range of tiles, and all rows for each.
#pragma once

#include <utility>

#include "fc_softmax/cpu_tiles.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

// The largest logits of one row so far, as a heap with the worst on top.
template <class A>
class Best {
 public:
  using Entry = std::pair<A, int64_t>;

  bool wants(A logit, int64_t capacity) const {
    return std::ssize(entries) < capacity || logit > entries.front().first;
  }

  void offer(A logit, int64_t column, int64_t capacity) {
    if (!wants(logit, capacity)) return;
    const auto better = [](const Entry& a, const Entry& b) { return a.first > b.first; };
    if (std::ssize(entries) == capacity) {
      std::pop_heap(entries.begin(), entries.end(), better);
      entries.pop_back();
    }
    entries.emplace_back(logit, column);
    std::push_heap(entries.begin(), entries.end(), better);
  }

  std::vector<Entry> entries;
};

template <class Products>
class ForwardWorker {
  using A = typename Products::Acc;
  using V = Vec<A>;

 public:
  ForwardWorker(const TileForward& sweep, const Layout& layout)
      : max(layout.columns.size(), kLowest<A>),
        exp_sum(layout.columns.size()),
        logit_sum(layout.columns.size()),
        best(sweep.best_count > 0 ? layout.slots : 0),
        sweep_(sweep),
        layout_(layout) {}

  void run(const PackedRows<Products>& rows, Range tiles) {
    Tile<Products> tile(sweep_, layout_);
    const Buffer<A> scratch(kBlockSize);
    A* logits = scratch.get();
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      tile.load(index);
      for (int64_t block = 0; block < layout_.blocks; ++block) {
        tile.multiply_rows(rows, block, logits);
        tile.finish_logits(block, logits);
        if (sweep_.formula.label_smoothing != 0) add_logits(tile, block, logits);
        tile.fill_targets(block, logits, kMasked<A>);
        A block_max[kBlockRows];
        find_max(tile.count, block, logits, block_max);
        if (!best.empty()) offer_best(tile, block, logits, block_max);
        add_exponentials(tile.count, block, logits, block_max,
                         layout_.kept_block<A>(sweep_, index, block));
      }
    }
  }

  // By slot, over this worker's tiles.
  std::vector<A> max;
  std::vector<A> exp_sum;
  std::vector<A> logit_sum;
  std::vector<Best<A>> best;

 private:
  void add_logits(const Tile<Products>& tile, int64_t block, A* logits) {
    tile.fill_targets(block, logits, 0);
    for (int64_t lane = 0; lane < layout_.width(block); lane += V::size()) {
      V sum(0);
      for (int64_t i = 0; i < tile.count; ++i) {
        const V weight(tile.class_weight != nullptr ? tile.class_weight[i] : 1);
        sum = at::vec::fmadd(V::loadu(logits + i * kBlockRows + lane), weight, sum);
      }
      A* total = &logit_sum[block * kBlockRows + lane];
      (V::loadu(total) + sum).store(total);
    }
  }

  // A NaN may get lost here; the sum of exponentials keeps it.
  void find_max(int64_t count, int64_t block, const A* logits, A* block_max) const {
    for (int64_t lane = 0; lane < layout_.width(block); lane += V::size()) {
      const auto row = [&](int64_t i) { return V::loadu(logits + i * kBlockRows + lane); };
      V largest = row(count - 1);
      for (int64_t i = 0; i + 1 < count; i += 2) {
        largest = at::vec::clamp_min(at::vec::clamp_min(row(i), row(i + 1)), largest);
      }
      largest.store(block_max + lane);
    }
  }

  void offer_best(const Tile<Products>& tile, int64_t block, const A* logits, const A* block_max) {
    for (int64_t lane = 0; lane < layout_.slots_in(block); ++lane) {
      Best<A>& row = best[block * kBlockRows + lane];
      if (!row.wants(block_max[lane], sweep_.best_count)) continue;
      for (int64_t i = 0; i < tile.count; ++i) {
        row.offer(logits[i * kBlockRows + lane], tile.first + i, sweep_.best_count);
      }
    }
  }

  // A kept block gets the exponentials, or under a softcap the logits, whose slope backward needs.
  void add_exponentials(int64_t count, int64_t block, const A* logits, const A* block_max,
                        A* kept) {
    const int64_t width = layout_.width(block);
    A* running_max = &max[block * kBlockRows];
    A* running_sum = &exp_sum[block * kBlockRows];
    for (int64_t lane = 0; lane < width; lane += V::size()) {
      const V before = V::loadu(running_max + lane);
      const V after = at::vec::clamp_min(V::loadu(block_max + lane), before);
      after.store(running_max + lane);
      (V::loadu(running_sum + lane) * exp_of(before - after)).store(running_sum + lane);
    }
    if (kept != nullptr && sweep_.formula.softcap != 0) {
      std::copy_n(logits, count * kBlockRows, std::exchange(kept, nullptr));
    }
    if (kept != nullptr) std::copy_n(running_max, width, kept + kBlockSize);
    for (int64_t lane = 0; lane < width; lane += V::size()) {
      const V largest = V::loadu(running_max + lane);
      V sum(0);
#pragma GCC unroll 4
      for (int64_t at = lane; at < count * kBlockRows; at += kBlockRows) {
        const V exponential = exp_of(V::loadu(logits + at) - largest);
        sum += exponential;
        if (kept != nullptr) exponential.store(kept + at);
      }
      (V::loadu(running_sum + lane) + sum).store(running_sum + lane);
    }
  }

  const TileForward& sweep_;
  const Layout& layout_;
};

template <class Products>
void sweep_forward(const TileForward& sweep) {
  using A = typename Products::Acc;
  const Layout layout(sweep);
  const PackedRows<Products> rows(sweep, layout, /*transposed=*/true);
  std::vector<ForwardWorker<Products>> workers(layout.workers, {sweep, layout});
  for_each_worker<Products>(layout.workers, [&](int64_t worker) {
    workers[worker].run(rows, share_of(layout.tiles, worker, layout.workers));
  });

  at::parallel_for(0, layout.slots, 256, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      const int64_t row = layout.rows[slot];
      Best<A> best;
      for (const auto& worker : workers) {
        static_cast<RowStats<A>*>(sweep.stats)[row].merge(
            {worker.max[slot], worker.exp_sum[slot], worker.logit_sum[slot]});
        if (sweep.best_count == 0) continue;
        for (const auto& [logit, column] : worker.best[slot].entries) {
          best.offer(logit, column, sweep.best_count);
        }
      }
      for (int64_t at = row * sweep.best_count; const auto& [logit, column] : best.entries) {
        static_cast<A*>(sweep.best_logits)[at] = logit;
        sweep.best_columns[at++] = column;
      }
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
