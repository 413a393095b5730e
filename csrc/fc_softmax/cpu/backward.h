// The CPU's backward sweep. For each block: the gradient G by its dot products, then
//   the rows' sums += G classes,  and  the classes' sums += G^T rows.
#pragma once

#include <cstring>

#include "fc_softmax/cpu/gradients.h"
#include "fc_softmax/cpu/worker.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

template <class A>
struct BackwardOutputs {
  const RowGrad<A>* row_grads;
  Gradient<A> rows;
  Gradient<A> classes;
  // Where the rows are the short side, their targets' terms are summed apart. Among the many small
  // terms of a long sweep, so large a one would cost digits.
  Sums<A> target_terms;
  c10::ArrayRef<Sums<A>> team_sums;  // over the short side
};

template <class Products>
class BackwardWorker : public Worker<Products, BackwardWorker<Products>> {
  using Base = Worker<Products, BackwardWorker>;
  using A = typename Products::Acc;
  using V = Vec<A>;
  using Base::block_, Base::classes_, Base::formula_, Base::plan_, Base::rows_, Base::share_;
  using Base::height, Base::row_at, Base::width;
  static constexpr int64_t kPerUnit = Products::kPerUnit;
  friend Base;

 public:
  BackwardWorker(const Shared<Products>& shared, int64_t index, const BackwardOutputs<A>& outputs)
      : Base(shared, index),
        outputs_(outputs),
        row_sums_(sums_for(plan_.rows, outputs.rows, index, shared.scratch)),
        class_sums_(sums_for(plan_.classes, outputs.classes, index, shared.scratch)),
        narrowed_(shared.scratch.template take_if<A>(
            kPerUnit > 1, plan_.block_pitch * this->block_rows() / kPerUnit)) {}

 private:
  Sums<A> sums_for(const Side& side, const Gradient<A>& gradient, int64_t index,
                   Scratch& scratch) const {
    return side.is_long ? gradient.take_sums(side.held(), plan_.pitch, scratch)
                        : outputs_.team_sums[index / plan_.team_size];
  }

  // Whether the current block adds to this side's sums, or else starts them. A team's are zeroed.
  bool accumulates(const Side& side) const {
    if (side.is_long) return this->part_.begin != this->start_;
    const Range share = plan_.rows.is_long ? share_.rows : share_.classes;
    return plan_.team_size > 1 || this->piece_.begin != share.begin;
  }

  const Gradient<A>& long_gradient() const {
    return plan_.rows.is_long ? outputs_.rows : outputs_.classes;
  }
  Sums<A>& long_sums() { return plan_.rows.is_long ? row_sums_ : class_sums_; }
  const RowGrad<A>& grad_of(int64_t row) const { return outputs_.row_grads[plan_.source_row(row)]; }

  void begin(Block block) {
    const bool recomputes = plan_.kept(0, block.classes.begin).exponentials == nullptr;
    this->long_vectors().load(this->piece_, /*transposes=*/recomputes);
    long_sums().origin = this->piece_.begin;
  }

  void visit(Block block) {
    const auto kept = plan_.kept(block.rows.begin, block.classes.begin);
    const int64_t products = int{kept.exponentials == nullptr} + int{row_sums_.vectors != nullptr} +
                             int{class_sums_.vectors != nullptr};
    this->fetch_next_piece(block, products);
    this->fetch(long_gradient().vectors, this->piece_);
    this->fetch_kept(this->next_);
    if (kept.exponentials == nullptr) this->make_logits(block);
    differentiate(block, kept);
    this->exclude(block, 0);
    std::fill(row_at(block.rows.size()), row_at(height(block)), A(0));
    if (row_sums_.vectors != nullptr) add_to_rows(block);
    if (class_sums_.vectors == nullptr) {
      add_targets(block, /*to_classes=*/false);
    } else if (kPerUnit == 1 && this->targets().size() > 32) {
      // So many terms lose fewer digits in the product than they would one by one.
      add_targets(block, /*to_classes=*/false);
      add_to_classes(block);
    } else {
      add_to_classes(block);
      add_targets(block, /*to_classes=*/true);
    }
    if (class_sums_.bias != nullptr) add_to_bias(block);
  }

  void end(Range piece) {
    write_gradient(plan_, this->long_vectors(), c10::ArrayRef(&long_sums(), 1), piece,
                   long_gradient());
  }

  // Writes G into the block. A target's entry is garbage.
  void differentiate(Block block, const typename Plan<Products>::KeptBlock& kept) {
    const typename Base::ClassValues weights(plan_.sweep.class_weight, block.classes, 1);
    const A* scales = classes_.scale(block.classes.begin);
    const int64_t end = width(block);
    const A cap = A(formula_.softcap);
    for (int64_t first = 0; first < block.rows.size(); first += kLanes<A>) {
      const int64_t rows = std::min(kLanes<A>, block.rows.size() - first);
      A rescaling[kLanes<A>] = {};  // from the kept maxima to the final ones
      if (kept.exponentials != nullptr) {
        for (int64_t i = 0; i < rows; ++i) {
          rescaling[i] = kept.maxima[first + i] - grad_of(block.rows.begin + first + i).max;
        }
        exp_of(V::loadu(rescaling)).store(rescaling);
      }
      for (int64_t row = first; row < first + rows; ++row) {
        const RowGrad<A> grad = grad_of(block.rows.begin + row);
        const A row_scale = this->logit_scale(block.rows.begin + row);
        const V minus_smoothing(-grad.smoothing * row_scale);
        const auto grad_at = [&](int64_t at, V exponential, V softmax) {
          return at::vec::fmadd(exponential, softmax, weights.at(at) * minus_smoothing) *
                 V::loadu(scales + at);
        };
        A* out = row_at(row);
        if (kept.exponentials != nullptr) {
          const V softmax(grad.softmax * rescaling[row - first] * row_scale);
          const auto* exponentials = kept.exponentials + row * plan_.classes.piece;
          for (int64_t at = 0; at < end; at += kLanes<A>) {
            grad_at(at, load_widened(exponentials + at), softmax).store(out + at);
          }
          continue;
        }
        for (int64_t at = 0; at < end; at += kLanes<A>) {
          const V logit = V::loadu(out + at);
          const V value = grad_at(at, exp_of(logit - V(grad.max)), V(grad.softmax * row_scale));
          (cap != 0 ? value * slope_of(logit, cap) : value).store(out + at);
        }
      }
    }
  }

  void add_to_thin_rows(Block block) {
    const Matrix& weight = plan_.sweep.weight;
    const Matrix by_feature{weight.only(block.classes.begin).data, weight.dtype,
                            weight.column_stride, 1};
    const bool accumulate = accumulates(plan_.rows);
    dispatch_stored<A>(weight.dtype, [&]<class T>(T /*type*/) {
      for (int64_t first = 0; first < plan_.features; first += kLanes<A>) {
        const Strip<T> strip(by_feature, Range{0, plan_.features}.piece_at(first, kLanes<A>),
                             block.classes.size());
        for (const T* values : strip.vectors) fetch_after(values, strip.features);
        for (int64_t row = 0; row < block.rows.size(); ++row) {
          A dots[kLanes<A>];
          multiply_thin(row_at(row), strip, dots, this->ahead_);
          A* sums = row_sums_.vector(block.rows.begin + row) + first;
          (accumulate ? V::loadu(sums) + V::loadu(dots) : V::loadu(dots)).store(sums);
        }
      }
    });
  }

  void add_to_rows(Block block) {
    if constexpr (kPerUnit == 1) {
      if (plan_.thin_transposed) return add_to_thin_rows(block);
    }
    const int64_t pitch = plan_.block_pitch / kPerUnit;
    const int64_t depth = kPerUnit > 1 ? width(block) / kPerUnit : block.classes.size();
    for (int64_t row = 0; kPerUnit > 1 && row < height(block); ++row) {
      const A* from = row_at(row);
      A* to = narrowed_ + row * pitch;
      for (int64_t at = 0; at < depth; at += kLanes<A>) {
        Products::along(from + at * kPerUnit, kPerUnit * kLanes<A>).store(to + at);
      }
    }
    Products::multiply({height(block), plan_.width, depth, pitch, classes_.right_pitch(),
                        plan_.pitch, accumulates(plan_.rows)},
                       kPerUnit > 1 ? narrowed_ : block_, classes_.right(block.classes.begin),
                       row_sums_.vector(block.rows.begin), this->ahead_);
  }

  void add_to_classes(Block block) {
    const int64_t pitch = plan_.block_pitch;
    ProductShape shape{block.classes.size(), plan_.width, height(block) / kPerUnit,   1,
                       rows_.right_pitch(),  plan_.pitch, accumulates(plan_.classes), pitch};
    if constexpr (kPerUnit > 1) {  // whose left operand has to be row-major
      shape.rows = width(block);
      shape.a_stride = this->block_rows() / kPerUnit;
      shape.a_depth_stride = 1;
      for (int64_t unit = 0; unit < shape.depth; unit += kLanes<A>) {
        for (int64_t at = 0; at < shape.rows; at += kLanes<A>) {
          const A* from = row_at(unit * kPerUnit) + at;
          transpose_square(
              [=](int64_t i) {
                return Products::across(V::loadu(from + 2 * i * pitch),
                                        V::loadu(from + (2 * i + 1) * pitch));
              },
              narrowed_ + at * shape.a_stride + unit, shape.a_stride);
        }
      }
    }
    Products::multiply(shape, kPerUnit > 1 ? narrowed_ : block_, rows_.right(block.rows.begin),
                       class_sums_.vector(block.classes.begin), this->ahead_);
  }

  void add_to_bias(Block block) {
    double* sums = class_sums_.bias_at(block.classes.begin);
    const int64_t end = width(block);
    if (!accumulates(plan_.classes)) std::fill_n(sums, end, 0);
    for (int64_t first = 0; first < end; first += kLanes<A>) {
      double parts[kLanes<A>] = {};
      for (int64_t row = 0; row < block.rows.size(); ++row) {
        const A* grads = row_at(row) + first;
#pragma omp simd
        for (int64_t i = 0; i < kLanes<A>; ++i) parts[i] += grads[i];
      }
      for (int64_t i = 0; i < kLanes<A>; ++i) sums[first + i] += parts[i];
    }
  }

  // It also writes their entries of G.
  void add_targets(Block block, bool to_classes) {
    const Sums<A>& row_sums = plan_.rows.is_long ? row_sums_ : outputs_.target_terms;
    for (const auto target : this->targets()) {
      const auto [row, column] = target;
      A grad = grad_of(row).target;
      if (formula_.bends_target()) {
        grad *= this->measure(target).slope * *rows_.scale(row) * *classes_.scale(column);
      }
      if (row_sums.vectors != nullptr) {
        add_scaled(row_sums.vector(row), classes_.plain(column), grad, plan_.width);
      }
      if (to_classes) {
        add_scaled(class_sums_.vector(column), rows_.plain(row), grad, plan_.width);
      }
      row_at(row - block.rows.begin)[column - block.classes.begin] = grad;
    }
  }

  const BackwardOutputs<A>& outputs_;
  Sums<A> row_sums_;
  Sums<A> class_sums_;
  A* narrowed_;  // G as a left operand, if that takes a conversion
};

inline void zero_row(const Matrix& matrix, int64_t row, int64_t features) {
  if (matrix.data == nullptr) return;
  std::memset(matrix.only(row).data, 0, features * matrix.element_bytes());
}

template <class Products>
void sweep_backward(const TileBackward& sweep) {
  using A = typename Products::Acc;
  constexpr int64_t kBlockRows = 192;  // the depth of the classes' product
  Scratch scratch;
  Plan<Products> plan(sweep, Phase::Backward, kBlockRows, scratch);
  BackwardOutputs<A> outputs{static_cast<const RowGrad<A>*>(sweep.row_grads),
                             {sweep.grad_input, nullptr, A(sweep.input_factor)},
                             {sweep.grad_weight, static_cast<A*>(sweep.grad_bias), 1}};
  outputs.rows.vectors.row_ids = plan.rows.matrix.row_ids;
  for (int64_t row = 0; plan.rows.count < sweep.rows && row < sweep.rows; ++row) {
    if (sweep.columns[row] == kIgnored) zero_row(sweep.grad_input, row, sweep.features);
  }
  if (plan.rows.count == 0) {
    for (int64_t column = 0; column < sweep.classes; ++column) {
      zero_row(sweep.grad_weight, column, sweep.features);
      if (outputs.classes.bias != nullptr) outputs.classes.bias[column] = 0;
    }
    return;
  }

  const bool input_grad = sweep.grad_input.data != nullptr;
  const bool weight_grad = sweep.grad_weight.data != nullptr;
  if (input_grad && !plan.rows.is_long) {
    const int64_t size = plan.rows.count * plan.pitch;
    outputs.target_terms = {scratch.take<A>(size), nullptr, plan.pitch};
    std::fill_n(outputs.target_terms.vectors, size, A(0));
  }
  const bool recomputes = !plan.keeps_all();
  const bool values = recomputes || sweep.formula.bends_target();
  const Shared<Products> shared(plan, {.values = values, .left = recomputes, .right = weight_grad},
                                {.values = values || input_grad,
                                 .right = input_grad && !plan.thin_transposed,
                                 .transposed = recomputes && !plan.thin},
                                scratch);
  const Gradient<A>& gradient = plan.rows.is_long ? outputs.classes : outputs.rows;
  auto parts = take_team_sums(plan, gradient, scratch);
  outputs.team_sums = parts;
  BackwardWorker<Products>::run_all(shared, outputs);

  if (outputs.target_terms.vectors != nullptr) parts.push_back(outputs.target_terms);
  if (gradient.vectors.data == nullptr && gradient.bias == nullptr) return;
  for_vector_ranges(plan.short_side().count, plan.features, [&](Range range) {
    write_gradient(plan, shared.vectors, c10::ArrayRef<Sums<A>>(parts), range, gradient);
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
