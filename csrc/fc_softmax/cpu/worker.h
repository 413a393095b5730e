// What a worker does in both directions: it walks over its tiles (plan.h), and makes their logits.
//
// A tile lies in memory as [rows, classes], so a register's lanes run along the classes.
#pragma once

#include <c10/util/ArrayRef.h>

#include <memory>
#include <span>

#include "fc_softmax/cpu/exp.h"
#include "fc_softmax/cpu/gemm/operands.h"
#include "fc_softmax/cpu/kept.h"
#include "fc_softmax/cpu/lists.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// What the workers of a sweep share.
template <class Gemm>
struct Shared {
  Shared(const Plan<Gemm>& plan, Uses row_uses, Uses class_uses, Scratch& scratch)
      : plan(plan),
        kept(plan),
        lists(plan.problem, plan.classes, scratch),
        outer_uses(plan.rows.is_outer ? row_uses : class_uses),
        inner(plan, plan.inner(), plan.rows.is_outer ? class_uses : row_uses, scratch),
        scratch(scratch) {
    for_vector_ranges(plan.inner().count, plan.problem.features,
                      [&](Range range) { inner.load(range); });
  }

  const Plan<Gemm>& plan;
  KeptTiles<Gemm> kept;
  Lists lists;
  Uses outer_uses;
  Operands<Gemm> inner;
  Scratch& scratch;
};

// For each block of its share of the outer axis, a worker calls these methods of `Derived`:
// begin(first tile), then visit(tile) for each block of the inner axis, then end().
template <class Gemm, class Derived>
class alignas(kCacheLine) Worker {
  using A = typename Gemm::Acc;
  using V = Vec<A>;

 public:
  static std::span<Derived> run_all(const Shared<Gemm>& shared, const auto&... arguments) {
    static_assert(std::is_trivially_destructible_v<Derived>);
    const Plan<Gemm>& plan = shared.plan;
    const std::span workers(shared.scratch.template take<Derived>(plan.workers), plan.workers);
    for (int64_t index = 0; index < plan.workers; ++index) {
      std::construct_at(&workers[index], shared, index, arguments...);
    }
    const auto walk_all = [&](Range blocks, Range visits) {
      at::parallel_for(0, plan.workers, 1, [&](int64_t begin, int64_t end) {
        [[maybe_unused]] const FlushDenormals flush;
        for (int64_t index = begin; index < end; ++index) workers[index].walk(blocks, visits);
        Gemm::release();
      });
    };
    const Range blocks{0, plan.blocks_per_share()};
    const Range visits{0, plan.inner().blocks()};
    if (plan.team_size == 1) {
      walk_all(blocks, visits);
      return workers;
    }
    // A team's members start at different inner blocks, and all workers stop before one reaches the
    // block where the next started. So no two add to the same sums at once, and the order of the
    // additions is fixed.
    for (int64_t block = 0; block < blocks.end; ++block) {
      for (int64_t visit = 0; visit < visits.end; visit += plan.spacing()) {
        walk_all({block, block + 1}, visits.block_at(visit, plan.spacing()));
      }
    }
    return workers;
  }

 private:
  friend Derived;

  Worker(const Shared<Gemm>& shared, int64_t index)
      : plan_(shared.plan),
        problem_(plan_.problem),
        formula_(problem_.formula),
        kept_(shared.kept),
        lists_(shared.lists),
        share_{plan_.share(plan_.rows, index), plan_.share(plan_.classes, index)},
        rows_(operands_of(plan_.rows, shared)),
        classes_(operands_of(plan_.classes, shared)),
        tile_(shared.scratch.template take<A>(tile_rows() * plan_.tile_stride)),
        targets_(shared.scratch.template take<Entry>(tile_rows())),
        start_(index % plan_.team_size * plan_.spacing() * plan_.inner().block) {}

  static Operands<Gemm> operands_of(const Axis& axis, const Shared<Gemm>& shared) {
    if (!axis.is_outer) return shared.inner;
    return {shared.plan, axis, shared.outer_uses, shared.scratch};
  }

  int64_t tile_rows() const {
    const int64_t rows = std::min(plan_.rows.block, plan_.rows.count);
    return round_up(rows, Gemm::kVnni == 1 ? 1 : Gemm::kVnni * kLanes<A>);
  }

  // `blocks` counts the outer blocks of the share. For each, `visits` counts the inner blocks from
  // start_ on, wrapping round at the end.
  void walk(Range blocks, Range visits) {
    auto& self = static_cast<Derived&>(*this);
    const bool by_rows = plan_.rows.is_outer;
    const Range outer = by_rows ? share_.rows : share_.classes;
    const Range inner = by_rows ? share_.classes : share_.rows;
    const int64_t outer_size = plan_.outer().block;
    const int64_t inner_size = plan_.inner().block;
    const auto tile_at = [&](int64_t first, int64_t other) {
      const Range of_outer = outer.block_at(first, outer_size);
      const Range of_inner = inner.block_at(other, inner_size);
      return by_rows ? Tile{of_outer, of_inner} : Tile{of_inner, of_outer};
    };
    const int64_t all_visits = plan_.inner().blocks();
    const int64_t end = std::min(outer.end, outer.begin + blocks.end * outer_size);
    for (int64_t first = outer.begin + blocks.begin * outer_size; first < end;
         first += outer_size) {
      outer_block_ = outer.block_at(first, outer_size);
      if (visits.begin == 0) self.begin(next_ = tile_at(first, start_));
      for (int64_t visit = visits.begin; visit < visits.end; ++visit) {
        const Tile tile = next_;
        inner_block_ = by_rows ? tile.classes : tile.rows;
        next_ = tile_at(visit + 1 < all_visits ? first : outer_block_.end,
                        inner_block_.end < inner.end ? inner_block_.end : 0);
        find_targets(tile);
        self.visit(tile);
      }
      if (visits.end == all_visits) self.end();
    }
  }

  Operands<Gemm>& outer_vectors() { return plan_.rows.is_outer ? rows_ : classes_; }

  // Has the GEMMs prefetch a part of these vectors of the outer axis. The tiles of one outer block
  // take a part each.
  void prefetch(const Matrix& matrix, Range vectors) {
    if (matrix.data == nullptr || matrix.column_stride != 1 || vectors.size() <= 0) return;
    const int64_t count = plan_.inner().count;
    if (matrix.row_ids != nullptr) {
      const int64_t first = vectors.size() * inner_block_.begin / count;
      Matrix part = matrix;
      part.row_ids += vectors.begin + first;
      return prefetcher_.add_scattered(part, vectors.size() * inner_block_.end / count - first,
                                       problem_.features * matrix.element_bytes());
    }
    if (matrix.row_stride > 2 * problem_.features) return;
    const int64_t bytes = vectors.size() * matrix.row_stride * matrix.element_bytes();
    prefetcher_.add(static_cast<const char*>(matrix.only(vectors.begin).data) +
                        bytes * inner_block_.begin / count,
                    bytes * inner_block_.size() / count);
  }

  // Restarts the prefetching, for a tile with this many GEMMs.
  void prefetch_next_block(Tile tile, int64_t gemms) {
    const int64_t fmas = gemms * tile.rows.size() * width(tile) * plan_.width / kLanes<A>;
    prefetcher_.restart(fmas / plan_.fmas_per_step());
    const Range share = plan_.rows.is_outer ? share_.rows : share_.classes;
    prefetch(plan_.outer().matrix, share.block_at(outer_block_.end, plan_.outer().block));
  }

  // Not beside GEMVs, whose few rows keep little, and which would be late with the weight.
  void prefetch_kept(Tile tile) {
    if (tile.classes.size() <= 0 || plan_.uses_gemv) return;
    const auto* kept = kept_.at(tile).exponentials;
    prefetcher_.add(kept, tile.rows.size() * plan_.classes.block * sizeof(*kept));
  }

  // A tile's sizes with their padding.
  static int64_t width(Tile tile) { return round_up(tile.classes.size(), kLanes<A>); }
  static int64_t height(Tile tile) { return round_up(tile.rows.size(), Gemm::kMStep); }
  A* row_at(int64_t row) const { return tile_ + row * plan_.tile_stride; }

  // A value for each of a tile's classes, padded with zeros.
  struct ClassValues {
    ClassValues(const void* values, Range classes, A fallback) {
      if (values != nullptr) {
        std::copy_n(static_cast<const A*>(values) + classes.begin, classes.size(), padded);
      } else {
        std::fill_n(padded, classes.size(), fallback);
      }
      V(0).store(padded + classes.size());
    }

    V at(int64_t column) const { return V::loadu(padded + column); }

    alignas(kCacheLine) A padded[kMaxClassBlock + kLanes<A>];
  };

  void make_logits(Tile tile) {
    rows_.multiply_by(classes_, tile, tile_, prefetcher_);
    const A cap = A(formula_.softcap);
    if (!formula_.bends_target() && formula_.dot_scale == 1 && problem_.bias == nullptr) return;
    const ClassValues bias(problem_.bias, tile.classes, 0);
    const A* scales = classes_.scale(tile.classes.begin);
    for (int64_t row = 0, end = width(tile); row < tile.rows.size(); ++row) {
      const V row_scale(logit_scale(tile.rows.begin + row));
      A* logits = row_at(row);
      for (int64_t at = 0; at < end; at += kLanes<A>) {
        V logit =
            at::vec::fmadd(V::loadu(logits + at), row_scale * V::loadu(scales + at), bias.at(at));
        if (cap != 0) logit = V(cap) * tanh_of(logit * V(1 / cap));
        logit.store(logits + at);
      }
    }
  }

  // A logit is this, times its class's scale, times the dot product.
  A logit_scale(int64_t row) const { return margins_of(row).scale * *rows_.scale(row); }

  Margins<A> margins_of(int64_t row) const {
    return formula_.template margins<A>(problem_.margins, problem_.source_row(row));
  }

  void find_targets(Tile tile) {
    int64_t count = 0;
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const int64_t column = problem_.columns[row];
      targets_[count] = {row, column};
      count += uint64_t(column - tile.classes.begin) < uint64_t(tile.classes.size());
    }
    target_count_ = count;
    listed_ = lists_.in(tile);
  }

  // Those in the current tile.
  c10::ArrayRef<Entry> targets() const { return {targets_, static_cast<size_t>(target_count_)}; }

  // A target's or a listed logit, in the accumulator's precision whatever the GEMMs' is.
  TargetLogit<A> target_logit_of(Entry target) const {
    const A* x = rows_.vector(target.row);
    const A* w = classes_.vector(target.column);
    const auto* bias = static_cast<const A*>(problem_.bias);
    const auto square_distance = [&](A of_x, A of_w) {
      return sum_registers<A>(plan_.width, [&](int64_t at) {
        const V difference = V::loadu(x + at) * V(of_x) - V::loadu(w + at) * V(of_w);
        return difference * difference;
      });
    };
    return target_logit(formula_, margins_of(target.row), dot(x, w, plan_.width),
                        bias != nullptr ? bias[target.column] : 0, *rows_.scale(target.row),
                        *classes_.scale(target.column), square_distance);
  }

  // Overwrites the rows' targets and listed classes, and the lanes past the tile's last class.
  void exclude(Tile tile, A filler) {
    const int64_t count = tile.classes.size();
    if (const int64_t used = count % kLanes<A>; used != 0) {
      for (int64_t row = 0; row < tile.rows.size(); ++row) {
        A* last = row_at(row) + count - used;
        V::set(V(filler), V::loadu(last), used).store(last);
      }
    }
    for (const Entry target : targets()) value_at(tile, target) = filler;
    for (const Entry& entry : listed_) value_at(tile, entry) = filler;
  }

  A& value_at(Tile tile, Entry entry) const {
    return row_at(entry.row - tile.rows.begin)[entry.column - tile.classes.begin];
  }

  const Plan<Gemm>& plan_;
  const Problem& problem_;
  Formula formula_;
  const KeptTiles<Gemm>& kept_;
  const Lists& lists_;
  Tile share_;
  Operands<Gemm> rows_;
  Operands<Gemm> classes_;
  A* tile_;
  Entry* targets_;
  int64_t start_;  // where on the inner axis each round begins
  int64_t target_count_ = 0;
  c10::ArrayRef<ListedEntry> listed_;  // in the current tile
  Range outer_block_{};                // of the current tile
  Range inner_block_{};
  Tile next_{};
  Prefetcher prefetcher_;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
