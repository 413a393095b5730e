// The CPU's backward sweep. For each tile and each group of blocks: the logits' gradient G into
// scratch, then  grad_weight += G rows  and  grad_rows^T += weight^T G.
#pragma once

#include <array>
#include <numeric>

#include "fc_softmax/cpu_tiles.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

// What the threads share.
template <class Products>
struct BackwardInputs {
  using A = typename Products::Acc;

  explicit BackwardInputs(const TileBackward& sweep)
      : sweep(sweep),
        layout(sweep),
        transposed_rows(sweep, layout, true, layout.kept_tiles < layout.tiles),
        rows(sweep, layout, false, sweep.grad_weight.data != nullptr),
        max(layout.columns.size(), RowGrad<A>().max),
        softmax(layout.columns.size()),
        smoothing(layout.columns.size()) {
    for (int64_t slot = 0; slot < layout.slots; ++slot) {
      const auto& grad = static_cast<const RowGrad<A>*>(sweep.row_grads)[layout.rows[slot]];
      max[slot] = grad.max;
      softmax[slot] = grad.softmax;
      smoothing[slot] = grad.smoothing;
    }
  }

  const TileBackward& sweep;
  Layout layout;
  PackedRows<Products> transposed_rows;
  PackedRows<Products> rows;
  std::vector<A> max;  // RowGrad's fields, by slot
  std::vector<A> softmax;
  std::vector<A> smoothing;
};

template <class Products>
class BackwardWorker {
  using A = typename Products::Acc;
  using Operand = typename Products::Operand;
  using V = Vec<A>;
  // A slice of the tile's weights and of their gradient stays in cache for this many blocks.
  static constexpr int64_t kGroup = 4;

 public:
  // `grad_rows` is [blocks, padded features, kBlockRows], and is added to. It may be null.
  BackwardWorker(const BackwardInputs<Products>& inputs, bool class_grads, A* grad_rows)
      : inputs_(inputs),
        sweep_(inputs.sweep),
        layout_(inputs.layout),
        tile_(sweep_, layout_),
        grad_rows_(grad_rows),
        weight_grads_(class_grads && sweep_.grad_weight.data != nullptr),
        bias_grads_(class_grads && sweep_.grad_bias != nullptr),
        grad_stride_(layout_.stride + kLaneStep),  // no power of two, which would alias in cache
        grad_vectors_(kTileClasses * grad_stride_),
        transposed_(layout_.stride * kTileClasses),
        narrowed_(layout_.stride * kTileClasses) {}

  void run(Range tiles, Range blocks) {
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      tile_.load(index);
      const Operand* weights = grad_rows_ != nullptr ? transpose_weights() : nullptr;
      if (bias_grads_) std::fill_n(bias_lanes_.get(), kTileClasses * V::size(), A(0));
      for (int64_t first = blocks.begin; first < blocks.end; first += kGroup) {
        const Range group{first, std::min(first + kGroup, blocks.end)};
        for (int64_t block = group.begin; block < group.end; ++block) {
          make_grad_logits(index, block, block - group.begin);
        }
        multiply_group(group, weights);
      }
      if (weight_grads_ || bias_grads_) store_class_grads();
    }
  }

 private:
  int64_t padded_count() const { return round_up(tile_.count, Products::kDepthStep); }

  const Operand* transpose_weights() {
    const int64_t size = sweep_.features * kTileClasses;
    if (tile_.count < kTileClasses) std::fill_n(transposed_.get(), size, A(0));
    transpose(tile_.vectors(), tile_.vector_stride(), transposed_.get(), kTileClasses, tile_.count,
              sweep_.features);
    return Products::left(transposed_.get(), size, narrowed_.get());
  }

  void make_grad_logits(int64_t index, int64_t block, int64_t place) {
    A* grad = grad_logits_.get() + place * kBlockSize;
    const A* kept = layout_.template kept_block<A>(sweep_, index, block);
    if (kept == nullptr) {
      tile_.multiply_rows(inputs_.transposed_rows, block, grad);
      tile_.finish_logits(block, grad);
    }
    const A* source = kept != nullptr ? kept : grad;
    if (sweep_.formula.softcap != 0) {
      differentiate<Source::kCappedLogits>(block, source, grad);
    } else if (kept != nullptr) {
      differentiate<Source::kExponentials>(block, source, grad);
    } else {
      differentiate<Source::kLogits>(block, source, grad);
    }
    tile_.fill_targets(block, grad, 0);
    if (bias_grads_) add_bias_lanes(block, grad);
    std::fill(grad + tile_.count * kBlockRows, grad + padded_count() * kBlockRows, A(0));

    Operand* scratch = grad_operands_.get() + 2 * place * kBlockSize;
    if (weight_grads_) as_left_[place] = Products::left(grad, tile_.count * kBlockRows, scratch);
    if (grad_rows_ != nullptr) {
      as_right_[place] = Products::right(grad, padded_count(), scratch + kBlockSize);
    }
  }

  enum class Source : uint8_t { kExponentials, kLogits, kCappedLogits };

  // Writes the gradient by the dot products. A target's entry is garbage.
  template <Source kSource>
  void differentiate(int64_t block, const A* source, A* grad) const {
    const int64_t width = layout_.width(block);
    const A* max = &inputs_.max[block * kBlockRows];
    const A* smoothing = &inputs_.smoothing[block * kBlockRows];
    A softmax[kBlockRows];
    for (int64_t lane = 0; lane < width; lane += V::size()) {
      V factor = V::loadu(&inputs_.softmax[block * kBlockRows + lane]);
      if constexpr (kSource == Source::kExponentials) {
        factor *= exp_of(V::loadu(source + kBlockSize + lane) - V::loadu(max + lane));
      }
      factor.store(softmax + lane);
    }
    const V inverse_cap(1 / A(sweep_.formula.softcap));
    const int64_t count = tile_.count;
    for (int64_t i = 0; i < count; ++i) {
      const V scale(tile_.scale[i]);
      const V minus_weight(tile_.class_weight != nullptr ? -tile_.class_weight[i] : -1);
      for (int64_t lane = 0; lane < width; lane += V::size()) {
        const V stored = V::loadu(source + i * kBlockRows + lane);
        V value = stored;
        if constexpr (kSource != Source::kExponentials) {
          value = exp_of(stored - V::loadu(max + lane));
        }
        value = at::vec::fmadd(value, V::loadu(softmax + lane),
                               minus_weight * V::loadu(smoothing + lane));
        if constexpr (kSource == Source::kCappedLogits) {
          const V ratio = stored * inverse_cap;
          value *= V(1) - ratio * ratio;
        }
        (value * scale).store(grad + i * kBlockRows + lane);
      }
    }
  }

  void add_bias_lanes(int64_t block, const A* grad) {
    for (int64_t i = 0; i < tile_.count; ++i) {
      V sum = V::loadu(bias_lanes_.get() + i * V::size());
      for (int64_t lane = 0; lane < layout_.width(block); lane += V::size()) {
        sum += V::loadu(grad + i * kBlockRows + lane);
      }
      sum.store(bias_lanes_.get() + i * V::size());
    }
  }

  void multiply_group(Range group, const Operand* weights) {
    for (int64_t feature = 0; feature < sweep_.features; feature += kBlockRows) {
      const int64_t span = std::min(kBlockRows, sweep_.features - feature);
      for (int64_t block = group.begin; weight_grads_ && block < group.end; ++block) {
        multiply({tile_.count, round_up(span, kLaneStep), layout_.width(block), kBlockRows,
                  kBlockRows, grad_stride_, block > 0},
                 as_left_[block - group.begin], inputs_.rows.at(block, feature),
                 grad_vectors_.get() + feature);
      }
      for (int64_t block = group.begin; weights != nullptr && block < group.end; ++block) {
        multiply({span, layout_.width(block), padded_count(), kTileClasses, kBlockRows, kBlockRows,
                  true},
                 weights + feature * kTileClasses, as_right_[block - group.begin],
                 grad_rows_ + (block * layout_.stride + feature) * kBlockRows);
      }
    }
  }

  void store_class_grads() {
    const int64_t features = sweep_.features;
    for (int64_t i = 0; i < tile_.count; ++i) {
      if (bias_grads_) {
        const A* lanes = bias_lanes_.get() + i * V::size();
        static_cast<A*>(sweep_.grad_bias)[tile_.first + i] = std::reduce(lanes, lanes + V::size());
      }
      if (!weight_grads_) continue;
      A* grad = grad_vectors_.get() + i * grad_stride_;
      if (layout_.blocks == 0) std::fill_n(grad, features, A(0));
      if (sweep_.formula.cosine_scale != 0) {  // normalisation drops the radial part
        const A* vector = tile_.vectors() + i * tile_.vector_stride();
        const A inverse = tile_.inverse_norms[i];
        const A radial = dot(vector, grad, features) * inverse * inverse;
        for (int64_t k = 0; k < features; ++k) grad[k] -= radial * vector[k];
      }
      transfer_row<true>(sweep_.grad_weight, tile_.first + i, grad, features);
    }
  }

  const BackwardInputs<Products>& inputs_;
  const TileBackward& sweep_;
  const Layout& layout_;
  Tile<Products> tile_;
  A* grad_rows_;
  bool weight_grads_;
  bool bias_grads_;
  int64_t grad_stride_;
  Buffer<A> grad_vectors_;
  Buffer<A> transposed_;
  Buffer<Operand> narrowed_;
  Buffer<A> grad_logits_{kGroup * kBlockSize};
  Buffer<Operand> grad_operands_{2 * kGroup * kBlockSize};
  Buffer<A> bias_lanes_{kTileClasses * V::size()};
  std::array<const Operand*, kGroup> as_left_{};
  std::array<const Operand*, kGroup> as_right_{};
};

// Sums `copies` of the transposed row gradients into grad_operand.
template <class A>
void store_row_grads(const TileBackward& sweep, const Layout& layout, A* grad_rows,
                     int64_t copies) {
  const int64_t size = layout.stride * kBlockRows;
  at::parallel_for(0, layout.blocks, 4, [&](int64_t begin, int64_t end) {
    const Buffer<A> rows(size);
    for (int64_t block = begin; block < end; ++block) {
      A* sum = grad_rows + block * size;
      for (int64_t copy = 1; copy < copies; ++copy) {
        const A* part = sum + copy * layout.blocks * size;
        for (int64_t i = 0; i < size; ++i) sum[i] += part[i];
      }
      transpose(sum, kBlockRows, rows.get(), layout.stride, layout.stride, kBlockRows);
      for (int64_t lane = 0; lane < layout.slots_in(block); ++lane) {
        transfer_row<true>(sweep.grad_operand, layout.rows[block * kBlockRows + lane],
                           rows.get() + lane * layout.stride, sweep.features);
      }
    }
  });
}

template <class Products>
void sweep_backward(const TileBackward& sweep) {
  using A = typename Products::Acc;
  using Worker = BackwardWorker<Products>;
  const BackwardInputs<Products> inputs(sweep);
  const Layout& layout = inputs.layout;
  const bool class_grads = sweep.grad_weight.data != nullptr || sweep.grad_bias != nullptr;
  const int64_t size =
      sweep.grad_operand.data != nullptr ? layout.blocks * layout.stride * kBlockRows : 0;

  // Threads that split the classes each need a copy of the rows' gradient. Where many copies would
  // outgrow the weight itself, that gradient gets a second pass, which splits the rows.
  const bool second_pass = layout.workers > 4 && layout.workers * layout.slots > sweep.classes &&
                           layout.blocks >= layout.workers && size > 0;
  const int64_t copies = second_pass ? 1 : layout.workers;
  const Buffer<A> grad_rows(copies * size);

  if (class_grads || !second_pass) {
    for_each_worker<Products>(layout.workers, [&](int64_t worker) {
      A* copy = size == 0 || second_pass ? nullptr : grad_rows.get() + worker * size;
      if (copy != nullptr) std::fill_n(copy, size, A(0));
      Worker(inputs, class_grads, copy)
          .run(share_of(layout.tiles, worker, layout.workers), {0, layout.blocks});
    });
  }
  if (second_pass) {
    std::fill_n(grad_rows.get(), size, A(0));
    for_each_worker<Products>(layout.workers, [&](int64_t worker) {
      Worker(inputs, false, grad_rows.get())
          .run({0, layout.tiles}, share_of(layout.blocks, worker, layout.workers));
    });
  }
  if (size > 0) store_row_grads(sweep, layout, grad_rows.get(), copies);
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
