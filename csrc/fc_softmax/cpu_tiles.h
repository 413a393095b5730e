// What the CPU's forward and backward sweeps share: packed rows, one thread's tile of classes,
// and the logits of a block.
//
// A block is [classes, kBlockRows], so vector lanes run along rows. Per-row statistics then need
// no horizontal sums, and the weight is a left operand, which is read where it lies.
#pragma once

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "fc_softmax/cpu_math.h"
#include "fc_softmax/cpu_products.h"
#include "fc_softmax/row_kernels.h"
#include "fc_softmax/tile_kernels.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

constexpr int64_t kBlockSize = kTileClasses * kBlockRows;
constexpr int64_t kLaneStep = 16;  // widths are padded to this, a multiple of every vector's size

// Aligned and uninitialised.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(c10::alloc_cpu(count * sizeof(T)))) {}
  T* get() const { return data_.get(); }

 private:
  std::unique_ptr<T, decltype([](T* data) { c10::free_cpu(data); })> data_;
};

template <class A>
A dot(const A* a, const A* b, int64_t count) {
  A sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(64 / sizeof(A))
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// `source` is [rows, columns]. Only the fixed-size form of transpose_mxn is vectorised for AVX2.
template <class A>
void transpose(const A* source, int64_t source_stride, A* out, int64_t out_stride, int64_t rows,
               int64_t columns) {
  constexpr int kSide = 16;
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      const A* from = source + row * source_stride + column;
      A* to = out + column * out_stride + row;
      if (row + kSide <= rows && column + kSide <= columns) {
        at::vec::transpose_mxn<A, kSide, kSide>(from, source_stride, to, out_stride);
      } else {
        at::vec::transpose_mxn(from, source_stride, to, out_stride,
                               std::min<int64_t>(kSide, rows - row),
                               std::min<int64_t>(kSide, columns - column));
      }
    }
  }
}

// Copies a row of `matrix` into `values`, or with kStore the other way round.
template <bool kStore, class A>
void transfer_row(const Matrix& matrix, int64_t row, A* values, int64_t count) {
  const auto transfer = [&]<class T>(T /*type*/) {
    T* stored = matrix.row<T>(row);
    if constexpr (kStore) {
      at::vec::convert(values, stored, count);  // our own outputs are dense
    } else if (matrix.column_stride == 1) {
      at::vec::convert(stored, values, count);
    } else {
      for (int64_t i = 0; i < count; ++i) values[i] = stored[i * matrix.column_stride];
    }
  };
  if constexpr (std::is_same_v<A, float>) {
    if (matrix.dtype == ScalarType::BFloat16) return transfer(c10::BFloat16{});
    if (matrix.dtype == ScalarType::Half) return transfer(c10::Half{});
  }
  transfer(A{});
}

struct Range {
  int64_t begin;
  int64_t end;
};

inline Range share_of(int64_t count, int64_t worker, int64_t workers) {
  return {count * worker / workers, count * (worker + 1) / workers};
}

// How a sweep is cut up. Ignored rows are dropped here: a slot is a place among the others.
struct Layout {
  explicit Layout(const TileSweep& sweep)
      : tiles(ceil_div(sweep.classes, kTileClasses)), stride(round_up(sweep.features, kLaneStep)) {
    for (int64_t row = 0; row < sweep.rows; ++row) {
      if (sweep.columns[row] != kIgnored) rows.push_back(row);
    }
    slots = static_cast<int64_t>(rows.size());
    blocks = ceil_div(slots, kBlockRows);
    for (const int64_t row : rows) columns.push_back(sweep.columns[row]);
    columns.resize(blocks * kBlockRows, kElsewhere);
    kept_tiles = blocks == 0 ? 0 : std::min(tiles, sweep.kept_size / (blocks * kKeptBlockSize));
    workers = std::min<int64_t>(at::get_num_threads(), tiles);
  }

  int64_t slots_in(int64_t block) const { return std::min(kBlockRows, slots - block * kBlockRows); }
  int64_t width(int64_t block) const { return round_up(slots_in(block), kLaneStep); }

  // Kept tiles are spread evenly, so that every thread has as many to recompute.
  template <class A>
  A* kept_block(const TileSweep& sweep, int64_t tile, int64_t block) const {
    const int64_t place = tile * kept_tiles / tiles;
    if ((tile + 1) * kept_tiles / tiles == place) return nullptr;
    return static_cast<A*>(sweep.kept) + (place * blocks + block) * kKeptBlockSize;
  }

  std::vector<int64_t> rows;     // by slot
  std::vector<int64_t> columns;  // by slot
  int64_t tiles;
  int64_t stride;  // the padded feature count
  int64_t slots;
  int64_t blocks;
  int64_t kept_tiles;
  int64_t workers;
};

template <class Products, class Body>
void for_each_worker(int64_t workers, const Body& body) {
  at::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t worker = begin; worker < end; ++worker) body(worker);
    Products::release();
  });
}

// Right operands made of the rows, one of `depth` x kBlockRows per block. Transposed, that is
// [features, rows]; otherwise a series of [rows, kBlockRows features].
template <class Products>
class PackedRows {
  using A = typename Products::Acc;
  using Operand = typename Products::Operand;

 public:
  PackedRows(const TileSweep& sweep, const Layout& layout, bool transposed, bool needed = true)
      : depth_(transposed ? layout.stride : round_up(sweep.features, kBlockRows)),
        data_(needed ? layout.blocks * depth_ * kBlockRows : 0) {
    const int64_t size = depth_ * kBlockRows;
    at::parallel_for(0, needed ? layout.blocks : 0, 4, [&](int64_t begin, int64_t end) {
      const Buffer<A> rows(size);
      const Buffer<A> arranged(size);
      for (int64_t block = begin; block < end; ++block) {
        std::fill_n(rows.get(), size, A(0));
        for (int64_t lane = 0; lane < layout.slots_in(block); ++lane) {
          transfer_row<false>(sweep.operand, layout.rows[block * kBlockRows + lane],
                              rows.get() + lane * depth_, sweep.features);
        }
        arrange(rows.get(), transposed, arranged.get());
        Operand* out = data_.get() + block * size;
        const Operand* packed = Products::right(arranged.get(), depth_, out);
        if (packed != out) std::copy_n(packed, size, out);
      }
    });
  }

  const Operand* at(int64_t block, int64_t feature) const {
    return data_.get() + (block * depth_ + feature) * kBlockRows;
  }

 private:
  void arrange(const A* rows, bool transposed, A* out) const {
    if (transposed) return transpose(rows, depth_, out, kBlockRows, kBlockRows, depth_);
    for (int64_t feature = 0; feature < depth_; feature += kBlockRows) {
      for (int64_t lane = 0; lane < kBlockRows; ++lane) {
        out = std::copy_n(rows + lane * depth_ + feature, kBlockRows, out);
      }
    }
  }

  int64_t depth_;
  Buffer<Operand> data_;
};

// One thread's current tile of classes. The weight is never copied beyond this.
template <class Products>
class Tile {
  using A = typename Products::Acc;
  using Operand = typename Products::Operand;
  static constexpr bool kNarrows = !std::is_same_v<A, Operand>;

 public:
  Tile(const TileSweep& sweep, const Layout& layout)
      : sweep_(sweep),
        layout_(layout),
        widened_(kTileClasses * layout.stride),
        narrowed_(kNarrows ? kTileClasses * layout.stride : 0) {}

  void load(int64_t tile) {
    first = tile * kTileClasses;
    count = std::min(kTileClasses, sweep_.classes - first);
    vectors_ = nullptr;
    operand_ = nullptr;
    const auto slice = [&](const void* values) {
      return values != nullptr ? static_cast<const A*>(values) + first : nullptr;
    };
    bias = slice(sweep_.bias);
    class_weight = slice(sweep_.class_weight);
    for (int64_t i = 0; i < count; ++i) {
      scale[i] = 1;
      if (sweep_.formula.cosine_scale == 0) continue;
      const A* vector = vectors() + i * vector_stride();
      inverse_norms[i] = inverse_norm(dot(vector, vector, sweep_.features));
      scale[i] = A(sweep_.formula.cosine_scale) * inverse_norms[i];
    }
  }

  // The class vectors in the accumulator's type.
  const A* vectors() {
    if (vectors_ != nullptr) return vectors_;
    if (is_readable_as<A>()) return vectors_ = sweep_.weight.row<A>(first);
    for (int64_t i = 0; i < count; ++i) {
      A* vector = widened_.get() + i * layout_.stride;
      transfer_row<false>(sweep_.weight, first + i, vector, sweep_.features);
      std::fill(vector + sweep_.features, vector + layout_.stride, A(0));
    }
    return vectors_ = widened_.get();
  }

  int64_t vector_stride() const {
    return is_readable_as<A>() ? sweep_.weight.row_stride : layout_.stride;
  }

  // The dot products of the tile's classes with a block's rows.
  void multiply_rows(const PackedRows<Products>& rows, int64_t block, A* out) {
    if (operand_ == nullptr) load_operand();
    const int64_t depth = round_up(sweep_.features, Products::kDepthStep);
    constexpr int64_t kMaxDepth = 1024;  // beyond it the right operand leaves the L2 cache
    if (depth == 0) std::fill_n(out, kBlockSize, A(0));
    for (int64_t done = 0; done < depth; done += kMaxDepth) {
      multiply({count, layout_.width(block), std::min(kMaxDepth, depth - done), operand_stride_,
                kBlockRows, kBlockRows, done > 0},
               operand_ + done, rows.at(block, done), out);
    }
  }

  // Turns dot products into logits, in place.
  void finish_logits(int64_t block, A* values) const {
    const A cap = A(sweep_.formula.softcap);
    if (cap == 0 && bias == nullptr && sweep_.formula.cosine_scale == 0) return;
    const int64_t width = layout_.width(block);
    for (int64_t i = 0; i < count; ++i) {
      const Vec<A> factor(scale[i]);
      const Vec<A> offset(bias != nullptr ? bias[i] : 0);
      for (A* at = values + i * kBlockRows; at < values + i * kBlockRows + width;
           at += Vec<A>::size()) {
        Vec<A> logit = at::vec::fmadd(Vec<A>::loadu(at), factor, offset);
        if (cap != 0) logit = Vec<A>(cap) * tanh_of(logit * Vec<A>(1 / cap));
        logit.store(at);
      }
    }
  }

  // Overwrites the entries of the block that belong to a row's own target.
  void fill_targets(int64_t block, A* values, A filler) const {
    const int64_t* columns = layout_.columns.data() + block * kBlockRows;
    const auto is_here = [&](int64_t lane) {
      return uint64_t(columns[lane] - first) < uint64_t(count);
    };
    int64_t hits = 0;
    for (int64_t lane = 0; lane < kBlockRows; ++lane) hits += is_here(lane);
    for (int64_t lane = 0; hits > 0 && lane < kBlockRows; ++lane) {
      if (is_here(lane)) values[(columns[lane] - first) * kBlockRows + lane] = filler;
    }
  }

  int64_t first = 0;
  int64_t count = 0;
  const A* bias = nullptr;
  const A* class_weight = nullptr;
  A scale[kTileClasses]{};  // logit = scale * dot + bias
  A inverse_norms[kTileClasses]{};

 private:
  template <class T>
  bool is_readable_as() const {
    const Matrix& weight = sweep_.weight;
    return weight.dtype == c10::CppTypeToScalarType<T>::value && weight.column_stride == 1 &&
           weight.row_stride >= sweep_.features && weight.row_stride < (1 << 16) &&
           weight.row_ids == nullptr && (!kNarrows || sweep_.features == layout_.stride);
  }

  void load_operand() {
    if (is_readable_as<Operand>()) {
      operand_ = sweep_.weight.row<Operand>(first);
      operand_stride_ = sweep_.weight.row_stride;
      return;
    }
    operand_stride_ = layout_.stride;
    for (int64_t i = count - 1; i >= 0; --i) {
      operand_ = Products::left(vectors() + i * vector_stride(), layout_.stride,
                                narrowed_.get() + (kNarrows ? i * layout_.stride : 0));
    }
  }

  const TileSweep& sweep_;
  const Layout& layout_;
  Buffer<A> widened_;
  Buffer<Operand> narrowed_;
  const A* vectors_ = nullptr;
  const Operand* operand_ = nullptr;
  int64_t operand_stride_ = 0;
};

// Calls body(Products{}).
template <class Body>
void dispatch_products(const TileSweep& sweep, const Body& body) {
  if (sweep.operand.dtype == ScalarType::Double) return body(PlainProducts<double>{});
#ifdef CPU_CAPABILITY_AVX512
  if (sweep.bfloat16_products) return body(Bfloat16Products{});
#endif
  body(PlainProducts<float>{});
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
