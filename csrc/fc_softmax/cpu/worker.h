// What a thread does in both directions: it walks over its blocks, and makes their logits.
//
// A block is [rows, a tile of classes], so vector lanes run along the classes.
#pragma once

#include <memory>
#include <span>

#include "fc_softmax/cpu/exp.h"
#include "fc_softmax/cpu/gemm/gemm.h"
#include "fc_softmax/cpu/gemm/operands.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

struct Block {
  Range rows;
  Range classes;
};

// What the threads of a sweep share.
template <class Products>
struct Shared {
  Shared(const Plan<Products>& plan, Forms row_forms, Forms class_forms, Scratch& scratch)
      : plan(plan),
        long_forms(plan.rows.is_long ? row_forms : class_forms),
        vectors(plan, plan.short_side(), plan.rows.is_long ? class_forms : row_forms, scratch),
        scratch(scratch) {
    for_vector_ranges(plan.short_side().count, plan.features,
                      [&](Range range) { vectors.load(range); });
  }

  const Plan<Products>& plan;
  Forms long_forms;
  Vectors<Products> vectors;  // of the short side
  Scratch& scratch;
};

// Runs visit(block) of `Derived` on every block of the worker's share. Around the blocks of each
// piece of the long side, it runs begin(block) and end(piece).
template <class Products, class Derived>
class alignas(kCacheLine) Worker {
  using A = typename Products::Acc;
  using V = Vec<A>;

 public:
  static std::span<Derived> run_all(const Shared<Products>& shared, const auto&... arguments) {
    static_assert(std::is_trivially_destructible_v<Derived>);
    const Plan<Products>& plan = shared.plan;
    const std::span workers(shared.scratch.template take<Derived>(plan.workers), plan.workers);
    for (int64_t index = 0; index < plan.workers; ++index) {
      std::construct_at(&workers[index], shared, index, arguments...);
    }
    const auto walk_all = [&](Range pieces, Range visits) {
      at::parallel_for(0, plan.workers, 1, [&](int64_t begin, int64_t end) {
        [[maybe_unused]] const FlushDenormals flush;
        for (int64_t index = begin; index < end; ++index) workers[index].walk(pieces, visits);
        Products::release();
      });
    };
    const Range pieces{0, plan.pieces_per_share()};
    const Range visits{0, plan.short_side().pieces()};
    if (plan.team_size == 1) {
      walk_all(pieces, visits);
      return workers;
    }
    // All stop before one reaches the place where the next member of its team set out. So no two
    // add to the same sums at once, and the order of the additions is fixed.
    for (int64_t piece = 0; piece < pieces.end; ++piece) {
      for (int64_t visit = 0; visit < visits.end; visit += plan.spacing()) {
        walk_all({piece, piece + 1}, visits.piece_at(visit, plan.spacing()));
      }
    }
    return workers;
  }

 private:
  friend Derived;

  Worker(const Shared<Products>& shared, int64_t index)
      : plan_(shared.plan),
        formula_(plan_.sweep.formula),
        share_{plan_.share(plan_.rows, index), plan_.share(plan_.classes, index)},
        rows_(vectors_of(plan_.rows, shared)),
        classes_(vectors_of(plan_.classes, shared)),
        block_(shared.scratch.template take<A>(block_rows() * plan_.block_pitch)),
        targets_(shared.scratch.template take<Target>(block_rows())),
        start_(index % plan_.team_size * plan_.spacing() * plan_.short_side().piece) {}

  static Vectors<Products> vectors_of(const Side& side, const Shared<Products>& shared) {
    if (!side.is_long) return shared.vectors;
    return {shared.plan, side, shared.long_forms, shared.scratch};
  }

  int64_t block_rows() const {
    const int64_t rows = std::min(plan_.rows.piece, plan_.rows.count);
    return round_up(rows, Products::kPerUnit == 1 ? 1 : Products::kPerUnit * kLanes<A>);
  }

  // For these pieces of the share, makes these of the visits that go once round the short side.
  void walk(Range pieces, Range visits) {
    auto& self = static_cast<Derived&>(*this);
    const bool by_rows = plan_.rows.is_long;
    const Range outer = by_rows ? share_.rows : share_.classes;
    const Range inner = by_rows ? share_.classes : share_.rows;
    const int64_t outer_piece = plan_.long_side().piece;
    const int64_t inner_piece = plan_.short_side().piece;
    const auto block_at = [&](int64_t first, int64_t other) {
      const Range piece = outer.piece_at(first, outer_piece);
      const Range part = inner.piece_at(other, inner_piece);
      return by_rows ? Block{piece, part} : Block{part, piece};
    };
    const int64_t all_visits = plan_.short_side().pieces();
    const int64_t end = std::min(outer.end, outer.begin + pieces.end * outer_piece);
    for (int64_t first = outer.begin + pieces.begin * outer_piece; first < end;
         first += outer_piece) {
      piece_ = outer.piece_at(first, outer_piece);
      if (visits.begin == 0) self.begin(next_ = block_at(first, start_));
      for (int64_t visit = visits.begin; visit < visits.end; ++visit) {
        const Block block = next_;
        part_ = by_rows ? block.classes : block.rows;
        next_ = block_at(visit + 1 < all_visits ? first : piece_.end,
                         part_.end < inner.end ? part_.end : 0);
        find_targets(block);
        self.visit(block);
      }
      if (visits.end == all_visits) self.end(piece_);
    }
  }

  Vectors<Products>& long_vectors() { return plan_.rows.is_long ? rows_ : classes_; }

  // Has the products fetch the current block's share of these vectors of the long side.
  void fetch(const Matrix& matrix, Range vectors) {
    const bool compact = matrix.column_stride == 1 && matrix.row_stride <= 2 * plan_.features;
    if (matrix.data == nullptr || matrix.row_ids != nullptr || !compact) return;
    const int64_t count = plan_.short_side().count;
    const int64_t bytes = vectors.size() * matrix.row_stride * matrix.element_bytes();
    ahead_.add(
        static_cast<const char*>(matrix.only(vectors.begin).data) + bytes * part_.begin / count,
        bytes * part_.size() / count);
  }

  // Starts on a block with this many products.
  void fetch_next_piece(Block block, int64_t products) {
    const int64_t vectors = products * block.rows.size() * width(block) * plan_.width / kLanes<A>;
    ahead_.restart(plan_.thin ? vectors : vectors / (kPatchRows * kPatchVectors));
    const Range share = plan_.rows.is_long ? share_.rows : share_.classes;
    fetch(plan_.long_side().matrix, share.piece_at(piece_.end, plan_.long_side().piece));
  }

  void fetch_kept(Block block) {
    if (plan_.thin || block.classes.size() <= 0) return;
    const auto* kept = plan_.kept(block.rows.begin, block.classes.begin).exponentials;
    ahead_.add(kept, block.rows.size() * plan_.classes.piece * sizeof(*kept));
  }

  static int64_t width(Block block) { return round_up(block.classes.size(), kLanes<A>); }
  static int64_t height(Block block) { return round_up(block.rows.size(), Products::kRowStep); }
  A* row_at(int64_t row) const { return block_ + row * plan_.block_pitch; }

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

    alignas(kCacheLine) A padded[kTileClasses + kLanes<A>];
  };

  void make_logits(Block block) {
    multiply_vectors(block);
    const A cap = A(formula_.softcap);
    const A cosine_scale = A(formula_.cosine_scale);
    if (cap == 0 && cosine_scale == 0 && plan_.sweep.bias == nullptr) return;
    const ClassValues bias(plan_.sweep.bias, block.classes, 0);
    const A* scales = classes_.scale(block.classes.begin);
    for (int64_t row = 0, end = width(block); row < block.rows.size(); ++row) {
      const V row_scale(logit_scale(block.rows.begin + row));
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
  A logit_scale(int64_t row) const {
    return formula_.cosine_scale == 0 ? 1 : A(formula_.cosine_scale) * *rows_.scale(row);
  }

  void multiply_vectors(Block block) {
    if (plan_.thin) {
      return classes_.for_each_strip(block.classes, [&](Range part, const auto& strip) {
        for (int64_t row = 0; row < block.rows.size(); ++row) {
          multiply_thin(rows_.plain(block.rows.begin + row), strip,
                        row_at(row) + (part.begin - block.classes.begin), ahead_);
        }
      });
    }
    constexpr int64_t kMaxDepth = 256;  // a longer chain of additions would be less exact than BLAS
    const int64_t depth = ceil_div(plan_.features, Products::kPerUnit);
    for (int64_t done = 0; done == 0 || done < depth; done += kMaxDepth) {
      Products::multiply({height(block), width(block), std::min(kMaxDepth, depth - done),
                          rows_.left_pitch(), plan_.block_pitch, plan_.block_pitch, done > 0},
                         rows_.left(block.rows.begin) + done,
                         classes_.transposed(block.classes.begin) + done * plan_.block_pitch,
                         block_, ahead_);
    }
  }

  // A row whose target is in the current block.
  struct Target {
    int64_t row;
    int64_t column;
  };

  void find_targets(Block block) {
    int64_t count = 0;
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      const int64_t column = plan_.columns[row];
      targets_[count] = {row, column};
      count += uint64_t(column - block.classes.begin) < uint64_t(block.classes.size());
    }
    target_count_ = count;
  }

  c10::ArrayRef<Target> targets() const { return {targets_, static_cast<size_t>(target_count_)}; }

  // In the accumulator's precision, whatever the products'.
  TargetLogit<A> measure(Target target) const {
    const A* x = rows_.plain(target.row);
    const A* w = classes_.plain(target.column);
    const auto* bias = static_cast<const A*>(plan_.sweep.bias);
    const auto square_distance = [&](A of_x, A of_w) {
      return sum_vectors<A>(plan_.width, [&](int64_t at) {
        const V difference = V::loadu(x + at) * V(of_x) - V::loadu(w + at) * V(of_w);
        return difference * difference;
      });
    };
    return target_logit(formula_, dot(x, w, plan_.width), bias != nullptr ? bias[target.column] : 0,
                        *rows_.scale(target.row), *classes_.scale(target.column), square_distance);
  }

  // Overwrites the rows' own targets, and the lanes past the tile's last class.
  void exclude(Block block, A filler) {
    const int64_t count = block.classes.size();
    if (const int64_t used = count % kLanes<A>; used != 0) {
      for (int64_t row = 0; row < block.rows.size(); ++row) {
        A* last = row_at(row) + count - used;
        V::set(V(filler), V::loadu(last), used).store(last);
      }
    }
    for (const auto [row, column] : targets()) {
      row_at(row - block.rows.begin)[column - block.classes.begin] = filler;
    }
  }

  const Plan<Products>& plan_;
  Formula formula_;
  Block share_;
  Vectors<Products> rows_;
  Vectors<Products> classes_;
  A* block_;
  Target* targets_;
  int64_t start_;  // where on the short side each round begins
  int64_t target_count_ = 0;
  Range piece_{};  // the current block's range of the long side, and of the short one
  Range part_{};
  Block next_{};
  Lookahead ahead_;
};

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
