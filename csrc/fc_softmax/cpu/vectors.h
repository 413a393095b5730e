// The vectors of one axis in the accumulator's type, whatever their dtype and strides.
#pragma once

#include "fc_softmax/cpu/gemm/pack.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

enum class Storage : uint8_t {
  InPlace,   // the matrix is dense, padded and of that type already
  Copy,      // load() converts them
  OnDemand,  // vector() converts one at a time, which only one thread may do
};

// Of the inner axis it holds all vectors, for all workers; of the outer one, a worker's block.
// Copies of this object share its arrays.
template <class A>
class Vectors {
 public:
  template <class Gemm>
  Vectors(const Plan<Gemm>& plan, const Axis& axis, Storage storage, Scratch& scratch)
      : axis_(axis),
        features_(plan.problem.features),
        stride_(storage == Storage::InPlace ? axis.matrix.row_stride : plan.stride),
        storage_(storage),
        copy_(scratch.take<A>((storage == Storage::Copy ? capacity() : 1) * plan.stride)),
        scales_(scratch.take<A>(capacity())) {
    std::fill_n(scales_, capacity(), A(1));
  }

  // Padded with zeros to whole registers. Under OnDemand, it lasts until the next call.
  const A* vector(int64_t index) const {
    if (storage_ == Storage::InPlace) return axis_.matrix.template row<A>(index);
    if (storage_ == Storage::Copy) return copy_ + place(index) * stride_;
    widen_into({index, index + 1}, copy_);
    return copy_;
  }

  // From that vector on: the inverse norms under cosine_scale, and otherwise ones.
  const A* scale(int64_t index) const { return scales_ + place(index); }

  // Calls body(part of the range, its Panel).
  template <class Body>
  void for_each_panel(Range range, const Body& body) const {
    const bool copied = storage_ == Storage::Copy;
    const Matrix matrix = copied ? Matrix{copy_, kDtype, stride_, 1} : axis_.matrix;
    const int64_t shift = copied ? origin_ : 0;
    dispatch_stored<A>(matrix.dtype, [&]<class T>(T /*type*/) {
      for (int64_t first = range.begin; first < range.end; first += kLanes<A>) {
        const Range part = range.block_at(first, kLanes<A>);
        body(part, Panel<T>(matrix, {part.begin - shift, part.end - shift}, features_));
      }
    });
  }

 protected:
  static constexpr ScalarType kDtype = c10::CppTypeToScalarType<A>::value;

  int64_t capacity() const { return round_up(axis_.held(), kLanes<A>); }
  int64_t place(int64_t index) const { return index - origin_; }  // in the arrays

  void load(Range range) {
    if (axis_.is_outer) origin_ = range.begin;
    if (storage_ == Storage::Copy) widen_into(range, copy_ + place(range.begin) * stride_);
  }

  void find_scales(Range panel) {
    A* scales = scales_ + place(panel.begin);
    for (int64_t i = 0; i < panel.size(); ++i) {
      const A* values = vector(panel.begin + i);
      scales[i] = dot(values, values, features_);
    }
    for (int64_t i = 0; i < kLanes<A>; ++i) scales[i] = inverse_norm(scales[i]);
  }

  const Axis& axis_;
  int64_t features_;
  int64_t stride_;  // between the results of vector()

 private:
  void widen_into(Range range, A* out) const {
    dispatch_stored<A>(axis_.matrix.dtype, [&]<class T>(T /*type*/) {
      widen<T>(axis_.matrix, range, features_, out, stride_);
    });
  }

  Storage storage_;
  int64_t origin_ = 0;  // the first vector of those that the arrays hold
  A* copy_;
  A* scales_;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
