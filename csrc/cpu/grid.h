// Cuts a shape into tiles. Dimensions are listed from the innermost out.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/kernel.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

using Extents = std::array<int64_t, kMaxDims>;
using Order = std::array<int, kMaxDims>;

constexpr Extents kOnes{1, 1, 1, 1, 1, 1, 1, 1};
constexpr Order kMemoryOrder{0, 1, 2, 3, 4, 5, 6, 7};

inline int64_t product(int dims, const int64_t* values) {
  return std::accumulate(values, values + dims, int64_t{1}, std::multiplies());
}

// The strides of a dense array that lacks the dimensions in the bit set `skipped`, and its size.
inline int64_t pack_strides(int dims, const int64_t* sizes, unsigned skipped, int64_t* strides) {
  int64_t count = 1;
  for (int dim = 0; dim < dims; ++dim) {
    const bool skips = skipped >> dim & 1;
    strides[dim] = skips ? 0 : count;
    if (!skips) count *= sizes[dim];
  }
  return count;
}

// The length of the fewest near-equal parts that are no longer than `most`.
inline int64_t even_part(int64_t size, int64_t most) {
  return size <= most ? size : ceil_div(size, ceil_div(size, most));
}

// Enlarges a tile's `extents` from the innermost dimension out, up to `capacity` elements. Where it
// can, it makes the tile's dense runs a multiple of `granule` elements, a power of two.
inline void grow(int dims, const int64_t* sizes, int64_t capacity, int64_t granule,
                 Extents& extents) {
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t least = std::exchange(extents[dim], 1);
    const int64_t most = std::max(least, capacity / product(dims, extents.data()));
    extents[dim] = even_part(sizes[dim], most);
    if (extents[dim] == sizes[dim]) {
      granule = std::max<int64_t>(1, granule >> __builtin_ctzll(sizes[dim]));
      continue;
    }
    if (granule <= most) {
      extents[dim] = granule * even_part(ceil_div(sizes[dim], granule), most / granule);
    }
    granule = 1;
  }
}

struct Tile {
  int dims;
  Extents origin, extents;

  int64_t offset(const int64_t* strides) const {
    return std::inner_product(strides, strides + dims, origin.begin(), int64_t{0});
  }
};

// Tiles are numbered along the dimensions in `order`. Those at the far edges may be smaller.
class Grid {
 public:
  Grid(int dims, const int64_t* sizes, const Extents& extents, const Order& order = kMemoryOrder)
      : dims_(dims), extents_(extents), order_(order) {
    for (int dim = 0; dim < dims; ++dim) {
      sizes_[dim] = sizes[dim];
      counts_[dim] = sizes[dim] <= extents[dim] ? 1 : ceil_div(sizes[dim], extents[dim]);
    }
  }

  const Extents& counts() const { return counts_; }
  int64_t size() const { return product(dims_, counts_.data()); }

  Tile operator[](int64_t index) const {
    Tile tile{dims_, {}, kOnes};
    for (int place = 0; place < dims_; ++place) {
      const int dim = order_[place];
      if (counts_[dim] > 1) {
        tile.origin[dim] = index % counts_[dim] * extents_[dim];
        index /= counts_[dim];
      }
      tile.extents[dim] = std::min(extents_[dim], sizes_[dim] - tile.origin[dim]);
    }
    return tile;
  }

 private:
  int dims_;
  Extents sizes_, extents_, counts_;
  Order order_;
};

// The dimension with the smallest stride, or -1 where that is the innermost one anyway. Broadcast
// dimensions do not count.
inline int transposed_dim(int dims, const int64_t* strides) {
  int first = 0;
  while (first < dims && strides[first] == 0) ++first;
  int best = first;
  for (int dim = first + 1; dim < dims; ++dim) {
    if (strides[dim] != 0 && strides[dim] < strides[best]) best = dim;
  }
  return best == first ? -1 : best;
}

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY
