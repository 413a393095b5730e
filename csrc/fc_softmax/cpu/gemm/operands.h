// The vectors of one axis as operands of the GEMMs c = a b, and the GEMM that makes the logits.
#pragma once

#include "fc_softmax/cpu/gemm/gemm.h"
#include "fc_softmax/cpu/vectors.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// What a sweep will ask of an axis.
struct Uses {
  bool values;        // vector() and scale(), which each of the others includes
  bool a;             // [vectors, features]: the rows, for the logits
  bool b;             // [vectors, features]: either axis, for the other one's gradient
  bool b_transposed;  // [features, vectors] for each block: the classes, for the logits
};

// Past a block's last vector, the operands hold copies of it, or garbage where nothing sums them.
template <class Gemm>
class Operands : public Vectors<typename Gemm::Acc> {
  using A = typename Gemm::Acc;
  using Base = Vectors<A>;
  using Base::axis_, Base::capacity, Base::place;
  static constexpr int64_t kVnni = Gemm::kVnni;
  static constexpr bool kPacks = kVnni > 1;  // otherwise vector() serves as a and as b

 public:
  Operands(const Plan<Gemm>& plan, const Axis& axis, Uses uses, Scratch& scratch)
      : Base(plan, axis, choose_storage(plan, axis, uses), scratch),
        plan_(plan),
        a_(scratch.take_if<A>(kPacks && uses.a, capacity() * a_stride())),
        b_(scratch.take_if<A>(kPacks && uses.b, capacity() * a_stride())),
        transposed_(scratch.take_if<A>(uses.b_transposed && !plan.uses_gemv,
                                       (axis.is_outer ? 1 : axis.blocks()) * transposed_size())) {}

  // On the outer axis, `range` replaces the last block. The inner axis may be loaded in parts, by
  // several threads. Where the logits are kept, there is no need to transpose.
  void load(Range range, bool transposes = true) {
    Base::load(range);
    const bool normalized = plan_.problem.formula.cosine_scale != 0;
    transposes = transposes && transposed_ != nullptr;
    if (!normalized && !transposes && a_ == nullptr && b_ == nullptr) return;
    this->for_each_panel(range, [&](Range part, const auto& panel) {
      if constexpr (kPacks) {
        const int64_t at = place(part.begin) * a_stride();
        if (a_ != nullptr) pack_a<Gemm>(panel, a_ + at, a_stride());
        if (b_ != nullptr) pack_b<Gemm>(panel, b_ + at, b_stride());
      }
      if (transposes) pack_b_transposed<Gemm>(panel, b_transposed(part.begin), plan_.tile_stride);
      if (normalized) this->find_scales(part);
    });
  }

  // From that vector on.
  const A* b(int64_t index) const {
    return kPacks ? b_ + place(index) * a_stride() : this->vector(index);
  }
  int64_t b_stride() const { return kPacks ? plan_.stride : this->stride_; }

  // Writes the tile's dot products, of these rows with `classes`, to `out`.
  void multiply_by(const Operands& classes, Tile tile, A* out, Prefetcher& prefetcher) const {
    const int64_t stride = plan_.tile_stride;
    if (plan_.uses_gemv) {
      return classes.for_each_panel(tile.classes, [&](Range part, const auto& panel) {
        for (int64_t row = 0; row < tile.rows.size(); ++row) {
          gemv(panel, this->vector(tile.rows.begin + row),
               out + row * stride + (part.begin - tile.classes.begin), prefetcher);
        }
      });
    }
    const int64_t m = round_up(tile.rows.size(), Gemm::kMStep);
    const int64_t n = round_up(tile.classes.size(), kLanes<A>);
    const int64_t k = ceil_div(this->features_, kVnni);
    for (int64_t done = 0; done == 0 || done < k; done += kMaxGemmK) {
      Gemm::multiply({m, n, std::min(kMaxGemmK, k - done), a_stride(), stride, stride, done > 0},
                     a(tile.rows.begin) + done,
                     classes.b_transposed(tile.classes.begin) + done * stride, out, prefetcher);
    }
  }

 private:
  static Storage choose_storage(const Plan<Gemm>& plan, const Axis& axis, Uses uses) {
    const Matrix& matrix = axis.matrix;
    const bool is_ready = matrix.dtype == Base::kDtype && matrix.column_stride == 1 &&
                          matrix.row_ids == nullptr && plan.problem.features == plan.width;
    // The microkernel is quicker on a copy, but beside GEMVs the copy would be most of the work.
    const bool is_operand = !kPacks && (uses.a || uses.b);
    if (is_ready && (plan.uses_gemv || !is_operand)) return Storage::InPlace;
    const bool is_used = uses.values || uses.a || uses.b || uses.b_transposed;
    // The inner axis is shared by threads, and panels have to be dense.
    const bool needs_copy = is_operand || !axis.is_outer || matrix.column_stride != 1;
    return is_used && needs_copy ? Storage::Copy : Storage::OnDemand;
  }

  const A* a(int64_t index) const {
    return kPacks ? a_ + place(index) * a_stride() : this->vector(index);
  }
  int64_t a_stride() const { return b_stride() / kVnni; }

  A* b_transposed(int64_t index) const {
    const int64_t at = place(index);
    if (axis_.is_outer) return transposed_ + at;
    return transposed_ + at / axis_.block * transposed_size() + at % axis_.block;
  }
  int64_t transposed_size() const { return plan_.stride / kVnni * plan_.tile_stride; }

  const Plan<Gemm>& plan_;
  A* a_;
  A* b_;
  A* transposed_;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
