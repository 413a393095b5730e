// The vectors of one side, arranged for the products.
#pragma once

#include "fc_softmax/cpu/gemm/pack.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

// What a sweep will ask of them.
struct Forms {
  bool values;      // plain(), scale() and the strips, which the others bring with them
  bool left;        // [vectors, features]
  bool right;       // the same, with depth running along the vectors
  bool transposed;  // a [features, vectors] for each piece
};

// A view of shared memory for the short side, and of one thread's for a piece of the long side.
// Past a piece's last vector, the operands hold copies of it, or garbage where nothing sums them.
template <class Products>
class Vectors {
  using A = typename Products::Acc;
  static constexpr int64_t kPerUnit = Products::kPerUnit;

 public:
  Vectors(const Plan<Products>& plan, const Side& side, Forms forms, Scratch& scratch)
      : plan_(plan), side_(side) {
    const Matrix& matrix = side.matrix;
    const int64_t held = round_up(side.held(), kLanes<A>);
    const int64_t size = held * plan.pitch;
    const bool is_operand = kPerUnit == 1 && (forms.left || forms.right);
    const bool is_plain = matrix.dtype == c10::CppTypeToScalarType<A>::value &&
                          matrix.column_stride == 1 && matrix.row_ids == nullptr &&
                          plan.features == plan.width;
    needed_ = forms.values || forms.left || forms.right || forms.transposed;
    // With thin rows, a copy of the weight would be most of the work.
    in_place_ = is_plain && (plan.thin || !is_operand);
    // Strips have to be dense, but the columns alone can do without them.
    const bool only_columns = is_column_major(matrix) && !forms.left && !forms.right &&
                              plan.sweep.formula.cosine_scale == 0;
    copies_ = needed_ && !in_place_ &&
              (is_operand || !side.is_long || (matrix.column_stride != 1 && !only_columns));
    plain_ = scratch.take<A>(copies_ ? size : plan.pitch);
    left_ = scratch.take_if<A>(forms.left && kPerUnit > 1, size / kPerUnit);
    right_ = scratch.take_if<A>(forms.right && kPerUnit > 1, size / kPerUnit);
    const int64_t pieces = side.is_long ? 1 : ceil_div(side.count, side.piece);
    transposed_ = scratch.take_if<A>(forms.transposed, pieces * transposed_size());
    scales_ = scratch.take<A>(held);
    std::fill_n(scales_, held, A(1));
  }

  // The long side forgets its last piece. The short side may be loaded in parts, by several
  // threads.
  void load(Range range, bool transposes = true) {
    if (side_.is_long) origin_ = range.begin;
    if (!needed_) return;
    if (copies_) widen_into(range, plain_ + (range.begin - origin_) * plan_.pitch);
    const bool normalized = plan_.sweep.formula.cosine_scale != 0;
    transposes = transposes && transposed_ != nullptr;
    if (transposes && !copies_ && is_column_major(side_.matrix)) {
      return dispatch_stored<A>(side_.matrix.dtype, [&]<class T>(T /*type*/) {
        copy_columns<Products, T>(side_.matrix, range, plan_.features, transposed_,
                                  plan_.block_pitch);
      });
    }
    if (!normalized && !transposes && left_ == nullptr && right_ == nullptr) return;
    for_each_strip(range, [&](Range part, const auto& strip) {
      if constexpr (kPerUnit > 1) {
        const int64_t units = (part.begin - origin_) * left_pitch();
        if (left_ != nullptr) pack_left<Products>(strip, left_ + units, left_pitch());
        if (right_ != nullptr) pack_right<Products>(strip, right_ + units, plan_.pitch);
      }
      if (transposes) pack_columns<Products>(strip, transposed(part.begin), plan_.block_pitch);
      if (normalized) measure(part);
    });
  }

  // Calls body(part of the range, its Strip).
  template <class Body>
  void for_each_strip(Range range, const Body& body) const {
    const Matrix matrix =
        copies_ ? Matrix{plain_, c10::CppTypeToScalarType<A>::value, plan_.pitch, 1} : side_.matrix;
    const int64_t shift = copies_ ? origin_ : 0;
    dispatch_stored<A>(matrix.dtype, [&]<class T>(T /*type*/) {
      for (int64_t first = range.begin; first < range.end; first += kLanes<A>) {
        const Range part = range.piece_at(first, kLanes<A>);
        body(part, Strip<T>(matrix, {part.begin - shift, part.end - shift}, plan_.features));
      }
    });
  }

  // One vector, padded with zeros. On the long side, it may last only until the next call.
  const A* plain(int64_t index) const {
    if (in_place_) return side_.matrix.template row<A>(index);
    if (copies_) return plain_ + (index - origin_) * plan_.pitch;
    widen_into({index, index + 1}, plain_);
    return plain_;
  }

  // The inverse norms from that vector on, under cosine_scale, and otherwise ones.
  const A* scale(int64_t index) const { return scales_ + (index - origin_); }

  // The operands, from that vector on.
  const A* left(int64_t index) const {
    return kPerUnit > 1 ? left_ + (index - origin_) * left_pitch() : plain(index);
  }
  const A* right(int64_t index) const {
    return kPerUnit > 1 ? right_ + (index - origin_) * left_pitch() : plain(index);
  }
  A* transposed(int64_t index) const {
    const int64_t place = index - origin_;
    if (side_.is_long) return transposed_ + place;
    return transposed_ + place / side_.piece * transposed_size() + place % side_.piece;
  }
  int64_t right_pitch() const {
    return kPerUnit == 1 && in_place_ ? side_.matrix.row_stride : plan_.pitch;
  }
  int64_t left_pitch() const { return right_pitch() / kPerUnit; }

 private:
  int64_t transposed_size() const { return plan_.pitch / kPerUnit * plan_.block_pitch; }

  void widen_into(Range range, A* out) const {
    dispatch_stored<A>(side_.matrix.dtype, [&]<class T>(T /*type*/) {
      widen<T>(side_.matrix, range, plan_.features, out, plan_.pitch);
    });
  }

  void measure(Range strip) {
    A* scales = scales_ + (strip.begin - origin_);
    for (int64_t i = 0; i < strip.size(); ++i) {
      const A* vector = plain(strip.begin + i);
      scales[i] = dot(vector, vector, plan_.width);
    }
    for (int64_t i = 0; i < kLanes<A>; ++i) scales[i] = inverse_norm(scales[i]);
  }

  const Plan<Products>& plan_;
  const Side& side_;
  bool needed_;
  bool in_place_;
  bool copies_;
  int64_t origin_ = 0;  // the first vector of those that the arrays hold
  A* plain_;
  A* left_;
  A* right_;
  A* transposed_;
  A* scales_;
};

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
