// The CPU's backward sweep. For each tile it finds G, the [rows, classes] gradient by the dot
// products, from kept exponentials or recomputed logits. Two GEMMs follow:
//   the rows' sums += G classes,  and  the classes' sums += G^T rows.
#pragma once

#include <cstring>

#include "fc_softmax/cpu/gradients.h"
#include "fc_softmax/cpu/worker.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

template <class A>
struct BackwardOutputs {
  const RowGrad<A>* row_grads;
  Gradient<A> rows;
  Gradient<A> classes;
  // Where the rows are the inner axis, their targets' terms are summed apart. Among the many small
  // terms of a long sweep, so large a one would cost digits.
  Sums<A> target_terms;
  c10::ArrayRef<Sums<A>> team_sums;  // for the inner axis
};

template <class Gemm>
class BackwardWorker : public Worker<Gemm, BackwardWorker<Gemm>> {
  using Base = Worker<Gemm, BackwardWorker>;
  using A = typename Gemm::Acc;
  using V = Vec<A>;
  using Base::height, Base::row_at, Base::width;
  using Base::kept_, Base::prefetcher_, Base::problem_;
  using Base::tile_, Base::classes_, Base::formula_, Base::plan_, Base::rows_, Base::share_;
  friend Base;

 public:
  BackwardWorker(const Shared<Gemm>& shared, int64_t index, const BackwardOutputs<A>& outputs)
      : Base(shared, index),
        outputs_(outputs),
        row_sums_(sums_for(plan_.rows, outputs.rows, index, shared.scratch)),
        class_sums_(sums_for(plan_.classes, outputs.classes, index, shared.scratch)),
        packed_(shared.scratch.template take_if<A>(
            Gemm::kVnni > 1, plan_.tile_stride * this->tile_rows() / Gemm::kVnni)) {}

 private:
  Sums<A> sums_for(const Axis& axis, const Gradient<A>& gradient, int64_t index,
                   Scratch& scratch) const {
    return axis.is_outer ? gradient.take_sums(axis.held(), plan_.stride, scratch)
                         : outputs_.team_sums[index / plan_.team_size];
  }

  // Whether the current tile adds to this axis's sums, or else overwrites them. The sums of a team
  // of several are zeroed beforehand.
  bool accumulates(const Axis& axis) const {
    if (axis.is_outer) return this->inner_block_.begin != this->start_;
    const Range share = plan_.rows.is_outer ? share_.rows : share_.classes;
    return plan_.team_size > 1 || this->outer_block_.begin != share.begin;
  }

  const Gradient<A>& outer_gradient() const {
    return plan_.rows.is_outer ? outputs_.rows : outputs_.classes;
  }
  Sums<A>& outer_sums() { return plan_.rows.is_outer ? row_sums_ : class_sums_; }
  const RowGrad<A>& grad_of(int64_t row) const {
    return outputs_.row_grads[problem_.source_row(row)];
  }

  void begin(Tile tile) {
    const bool recomputes = kept_.at(tile).exponentials == nullptr;
    this->outer_vectors().load(this->outer_block_, /*transposes=*/recomputes);
    outer_sums().origin = this->outer_block_.begin;
  }

  void visit(Tile tile) {
    const auto kept = kept_.at(tile);
    const int64_t gemms = int{kept.exponentials == nullptr} + int{row_sums_.vectors != nullptr} +
                          int{class_sums_.vectors != nullptr};
    this->prefetch_next_block(tile, gemms);
    this->prefetch(outer_gradient().vectors, this->outer_block_);
    this->prefetch_kept(this->next_);
    if (kept.exponentials == nullptr) this->make_logits(tile);
    differentiate(tile, kept);
    this->exclude(tile, 0);
    std::fill(row_at(tile.rows.size()), row_at(height(tile)), A(0));
    if (row_sums_.vectors != nullptr) add_to_rows(tile);
    if (class_sums_.vectors == nullptr) {
      add_targets(tile, /*to_classes=*/false);
    } else if (Gemm::kVnni == 1 &&
               this->targets().size() + this->listed_.size() > kMaxSeparateTargets) {
      // The targets go into G, and so through the classes' GEMM.
      add_targets(tile, /*to_classes=*/false);
      add_to_classes(tile);
    } else {
      add_to_classes(tile);
      add_targets(tile, /*to_classes=*/true);
    }
    if (class_sums_.bias != nullptr) add_to_bias(tile);
  }

  void end() {
    write_gradient(plan_, this->outer_vectors(), c10::ArrayRef(&outer_sums(), 1),
                   this->outer_block_, outer_gradient());
  }

  void restore_logits(Tile tile, const KeptTile<Gemm>& kept) {
    for (int64_t row = 0, end = width(tile); row < tile.rows.size(); ++row) {
      const auto* from = kept.logits() + row * plan_.classes.block;
      const V max(kept.maxima[row]);
      A* logits = row_at(row);
      for (int64_t at = 0; at < end; at += kLanes<A>)
        (load_widened(from + at) + max).store(logits + at);
    }
  }

  // Writes G into the tile. The targets' and the listed entries are garbage.
  void differentiate(Tile tile, const KeptTile<Gemm>& kept) {
    const typename Base::ClassValues weights(problem_.class_weight, tile.classes, 1);
    const A* scales = classes_.scale(tile.classes.begin);
    const int64_t end = width(tile);
    const bool has_exponentials = kept.exponentials != nullptr && !keeps_logits(formula_);
    if (kept.exponentials != nullptr && !has_exponentials) restore_logits(tile, kept);
    const typename Base::ClassValues correction(problem_.correction,
                                                has_exponentials ? Range{} : tile.classes, 1);
    const bool is_plain = problem_.correction == nullptr && !formula_.entropy;
    const A cap = A(formula_.softcap);
    for (int64_t first = 0; first < tile.rows.size(); first += kLanes<A>) {
      const int64_t rows = std::min(kLanes<A>, tile.rows.size() - first);
      A rescaling[kLanes<A>] = {};  // from the kept maxima to the final ones
      if (has_exponentials) {
        for (int64_t i = 0; i < rows; ++i) {
          rescaling[i] = kept.maxima[first + i] - grad_of(tile.rows.begin + first + i).max;
        }
        exp_of(V::loadu(rescaling)).store(rescaling);
      }
      for (int64_t row = first; row < first + rows; ++row) {
        const RowGrad<A> grad = grad_of(tile.rows.begin + row);
        const A row_scale = this->logit_scale(tile.rows.begin + row);
        const V minus_smoothing(-grad.smoothing * row_scale);
        const auto grad_at = [&](int64_t at, V exponential, V softmax) {
          return at::vec::fmadd(exponential, softmax, weights.at(at) * minus_smoothing) *
                 V::loadu(scales + at);
        };
        A* out = row_at(row);
        if (has_exponentials) {
          const V softmax(grad.softmax * rescaling[row - first] * row_scale);
          const auto* exponentials = kept.exponentials + row * plan_.classes.block;
          for (int64_t at = 0; at < end; at += kLanes<A>) {
            grad_at(at, load_widened(exponentials + at), softmax).store(out + at);
          }
          continue;
        }
        const V max(grad.max);
        const V softmax(grad.softmax * row_scale);
        const V entropy(grad.entropy * row_scale);
        for (int64_t at = 0; at < end; at += kLanes<A>) {
          const V logit = V::loadu(out + at);
          const V factor =
              is_plain ? softmax
                       : at::vec::fmadd(gap_of(max, logit), entropy, softmax) * correction.at(at);
          const V value = grad_at(at, exp_of(logit - max), factor);
          (cap != 0 ? value * softcap_slope(logit, V(cap)) : value).store(out + at);
        }
      }
    }
  }

  void add_to_rows(Tile tile) {
    const GemmShape shape{.m = height(tile),
                          .n = plan_.width,
                          .k = tile.classes.size(),
                          .a_stride = plan_.tile_stride,
                          .b_stride = classes_.b_stride(),
                          .c_stride = plan_.stride,
                          .accumulate = accumulates(plan_.rows)};
    Gemm::multiply_tile(shape, tile_, classes_.b(tile.classes.begin),
                        row_sums_.vector(tile.rows.begin), packed_, prefetcher_);
  }

  void add_to_classes(Tile tile) {
    const GemmShape shape{.m = tile.classes.size(),
                          .n = plan_.width,
                          .k = height(tile),
                          .a_stride = 1,
                          .b_stride = rows_.b_stride(),
                          .c_stride = plan_.stride,
                          .accumulate = accumulates(plan_.classes),
                          .a_k_stride = plan_.tile_stride};
    Gemm::multiply_tile(shape, tile_, rows_.b(tile.rows.begin),
                        class_sums_.vector(tile.classes.begin), packed_, prefetcher_);
  }

  void add_to_bias(Tile tile) {
    double* sums = class_sums_.bias_at(tile.classes.begin);
    const int64_t end = width(tile);
    if (!accumulates(plan_.classes)) std::fill_n(sums, end, 0);
    for (int64_t first = 0; first < end; first += kLanes<A>) {
      double parts[kLanes<A>] = {};
      for (int64_t row = 0; row < tile.rows.size(); ++row) {
        const A* grads = row_at(row) + first;
#pragma omp simd
        for (int64_t i = 0; i < kLanes<A>; ++i) parts[i] += grads[i];
      }
      for (int64_t i = 0; i < kLanes<A>; ++i) sums[first + i] += parts[i];
    }
  }

  // Adds the terms of the targets and the listed classes to the rows' sums, and if asked to the
  // classes'. It also writes their entries of G, for the GEMM or the bias's sum that follows.
  void add_targets(Tile tile, bool to_classes) {
    const auto add = [&](Entry entry, A grad, const Sums<A>& row_sums, Margins<A>* margin_grads) {
      const auto [row, column] = entry;
      A slope = A(formula_.dot_scale);
      if (formula_.bends_target()) {
        const TargetLogit<A> logit = this->target_logit_of(entry);
        slope = logit.slope * *rows_.scale(row) * *classes_.scale(column);
        if (margin_grads != nullptr) {
          margin_grads[problem_.source_row(row)] = logit.margin_grads(this->margins_of(row), grad);
        }
      }
      grad *= slope;
      if (row_sums.vectors != nullptr) {
        add_scaled(row_sums.vector(row), classes_.vector(column), grad, plan_.width);
      }
      if (to_classes) {
        add_scaled(class_sums_.vector(column), rows_.vector(row), grad, plan_.width);
      }
      this->value_at(tile, entry) = grad;
    };
    for (const Entry target : this->targets()) {
      add(target, grad_of(target.row).target,
          plan_.rows.is_outer ? row_sums_ : outputs_.target_terms, outputs_.rows.margins);
    }
    // Several workers have classes of one row's list, so these cannot go into target_terms.
    for (const ListedEntry& entry : this->listed_) {
      add(entry, static_cast<const A*>(problem_.listed_values)[entry.slot], row_sums_, nullptr);
    }
  }

  const BackwardOutputs<A>& outputs_;
  Sums<A> row_sums_;
  Sums<A> class_sums_;
  A* packed_;  // G as a GEMM's operand, if that takes a conversion
};

inline void zero_row(const Matrix& matrix, int64_t row, int64_t features) {
  if (matrix.data == nullptr) return;
  std::memset(matrix.only(row).data, 0, features * matrix.element_bytes());
}

template <class Gemm>
void sweep_backward(const CpuBackward& sweep) {
  using A = typename Gemm::Acc;
  Scratch scratch;
  const Problem problem(sweep, scratch);
  BackwardOutputs<A> outputs{
      static_cast<const RowGrad<A>*>(sweep.row_grads),
      {sweep.grad_input, nullptr, A(sweep.input_factor)},
      {sweep.grad_weight, static_cast<A*>(sweep.grad_bias), 1, sweep.accumulates}};
  outputs.rows.margins = static_cast<Margins<A>*>(sweep.grad_margins);
  outputs.rows.vectors.row_ids = problem.input.row_ids;
  for (int64_t row = 0; row < sweep.row_count; ++row) {
    if (sweep.columns[row] == kIgnored) zero_row(sweep.grad_input, row, sweep.features);
  }
  if (problem.row_count == 0) {
    for (int64_t column = 0; column < sweep.class_count && !sweep.accumulates; ++column) {
      zero_row(sweep.grad_weight, column, sweep.features);
      if (outputs.classes.bias != nullptr) outputs.classes.bias[column] = 0;
    }
    return;
  }

  Plan<Gemm> plan(problem, Phase::Backward, KeptHeader::read(problem).class_block);
  const bool input_grad = sweep.grad_input.data != nullptr;
  const bool weight_grad = sweep.grad_weight.data != nullptr;
  if (input_grad && !plan.rows.is_outer) {
    const int64_t size = plan.rows.count * plan.stride;
    outputs.target_terms = {scratch.take<A>(size), nullptr, plan.stride};
    std::fill_n(outputs.target_terms.vectors, size, A(0));
  }
  const bool recomputes = !KeptTiles<Gemm>(plan).has_all();
  const bool values = recomputes || sweep.formula.bends_target();
  const Shared<Gemm> shared(plan, {.values = values, .a = recomputes, .b = weight_grad},
                            {.values = values, .b = input_grad, .b_transposed = recomputes},
                            scratch);
  const Gradient<A>& gradient = plan.rows.is_outer ? outputs.classes : outputs.rows;
  auto parts = take_team_sums(plan, gradient, scratch);
  outputs.team_sums = parts;
  BackwardWorker<Gemm>::run_all(shared, outputs);

  if (outputs.target_terms.vectors != nullptr) parts.push_back(outputs.target_terms);
  if (gradient.vectors.data == nullptr && gradient.bias == nullptr) return;
  for_vector_ranges(plan.inner().count, sweep.features, [&](Range range) {
    write_gradient(plan, shared.inner, c10::ArrayRef<Sums<A>>(parts), range, gradient);
  });
}

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
