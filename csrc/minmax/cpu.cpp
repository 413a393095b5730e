// The shape is cut into tiles that fit in cache, and the arithmetic sees only flat
// arrays. An operand that is not flat over a tile is copied through a buffer. Tiles that share a
// broadcast input follow each other, so its buffer is filled once, and its gradient's summed once.
#include <ATen/Parallel.h>

#include <algorithm>
#include <array>

#include "minmax/kernels.h"
#include "minmax/lanes.h"
#include "minmax/math.h"

namespace torch_ext {
namespace minmax {
namespace {

constexpr int64_t kBufferBytes = 32 << 10;
constexpr int64_t kLongLine = 256;  // buffering lines this long costs less than hopping
constexpr int64_t kBytesPerThread = 32 << 10;
constexpr int64_t kTransposedWidth = 64;
constexpr int64_t kTilesPerFloatSum = 64;  // then it moves to a double, before rounding adds up
constexpr int64_t kTilesPerSlice = 12;
constexpr int64_t kSlicesWanted = 64;  // not the thread count, so that sums do not depend on it

using Extents = std::array<int64_t, kMaxDims>;

template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, T, double>;

// Strides of a dense array, which lacks the `skipped` dimensions. Returns its size.
int64_t pack_strides(int dims, const int64_t* sizes, const bool* skipped, Extents& strides) {
  int64_t count = 1;
  for (int dim = 0; dim < dims; ++dim) {
    const bool skips = skipped != nullptr && skipped[dim];
    strides[dim] = skips ? 0 : count;
    if (!skips) count *= sizes[dim];
  }
  return count;
}

struct Tile {
  int dims = 0;
  Extents origin{}, extents{};

  int64_t offset(const int64_t* strides) const {
    int64_t sum = 0;
    for (int dim = 0; dim < dims; ++dim) sum += origin[dim] * strides[dim];
    return sum;
  }

  bool is_flat(const int64_t* strides) const {
    int64_t count = 1;
    for (int dim = 0; dim < dims; count *= extents[dim++]) {
      if (extents[dim] > 1 && strides[dim] != count) return false;
    }
    return true;
  }

  // Calls line(a, b) with the offsets, under two sets of strides, of each line along dimension 0.
  template <class Line>
  void for_each_line(const int64_t* a_strides, const int64_t* b_strides, const Line& line) const {
    Extents index{};
    int64_t a = 0;
    int64_t b = 0;
    const int64_t lines = dims > 1 ? extents[1] : 1;
    const int64_t a_step = a_strides[1];
    const int64_t b_step = b_strides[1];
    while (true) {
      for (int64_t at = 0; at < lines; ++at) line(a + at * a_step, b + at * b_step);
      int dim = 2;
      for (; dim < dims && ++index[dim] == extents[dim]; index[dim++] = 0) {
        a -= (extents[dim] - 1) * a_strides[dim];
        b -= (extents[dim] - 1) * b_strides[dim];
      }
      if (dim >= dims) return;
      a += a_strides[dim];
      b += b_strides[dim];
    }
  }
};

// The dimension along which an input is closest to dense, unless that is dimension 0.
int transposed_dim(int dims, const int64_t* sizes, const int64_t* strides) {
  int best = 0;
  for (int dim = 1; dim < dims; ++dim) {
    if (sizes[dim] > 1 && strides[dim] != 0 && strides[dim] < strides[best]) best = dim;
  }
  return best == 0 ? kNone : best;
}

template <class To, class From>
void copy_tile(Tile tile, To* to, Extents to_strides, const From* from, const int64_t* strides) {
  Extents from_strides;
  std::copy_n(strides, kMaxDims, from_strides.begin());
  if (const int dim = transposed_dim(tile.dims, tile.extents.data(), strides); dim != kNone) {
    for (Extents* values : {&tile.extents, &to_strides, &from_strides}) {
      std::swap((*values)[0], (*values)[dim]);
    }
  }
  const int64_t count = tile.extents[0];
  const int64_t to_step = to_strides[0];
  const int64_t from_step = from_strides[0];
  tile.for_each_line(to_strides.data(), from_strides.data(), [=](int64_t a, int64_t b) {
    if (to_step == 1 && from_step == 0) {
      std::fill_n(to + a, count, static_cast<To>(from[b]));
    } else if (to_step == 1 && from_step == 1) {
      std::copy_n(from + b, count, to + a);
    } else {
      for (int64_t at = 0; at < count; ++at) to[a + at * to_step] = from[b + at * from_step];
    }
  });
}

// The length of the fewest near-equal parts that are no longer than `most`, so that tiles are of
// like cost. Long parts are whole cache lines.
int64_t even_part(int64_t size, int64_t most) {
  const int64_t part = ceil_div(size, ceil_div(size, most));
  return std::min({round_up(part, 64), size, most});
}

// Whether tiles that share a broadcast input lie apart, in a tensor too large for the near caches.
// Prefetching starts anew after each hop, so such tiles are best long.
bool hops(const Args& args, int64_t capacity) {
  int64_t count = 1;
  bool apart = false;
  bool varies = false;
  for (int dim = 0; dim < args.dims; count *= args.sizes[dim++]) {
    apart |= args.repeats[dim] && varies && count > capacity / 4;
    varies |= !args.repeats[dim];
  }
  return apart && count > 64 * capacity;
}

// A `run` is the tiles that differ only in the repeating dimensions. Where they gain by sharing a
// buffer, they are numbered consecutively.
class Tiling {
 public:
  Tiling(const Args& args, int64_t capacity) : args_(args) {
    const bool shares = args.summed != kNone || args.sizes[0] < kLongLine;
    if (!shares || !hops(args, capacity)) capacity /= 4;  // to stay in the first-level cache
    extents_.fill(1);
    int across = kNone;
    for (const Input& input : args.inputs) {
      if (across == kNone) across = transposed_dim(args.dims, args.sizes, input.strides);
    }
    if (across != kNone) {
      extents_[across] =
          std::min(args.sizes[across], capacity / std::min(args.sizes[0], kTransposedWidth));
      capacity /= extents_[across];
    }
    for (int dim = 0; dim < args.dims; ++dim) {
      if (dim != across) {
        extents_[dim] = even_part(args.sizes[dim], capacity);
        capacity /= extents_[dim];
      }
      counts_[dim] = ceil_div(args.sizes[dim], extents_[dim]);
      (args.repeats[dim] ? tiles_per_run : runs) *= counts_[dim];
      tile_elements *= extents_[dim];
    }
    int place = 0;
    for (int dim = args.dims - 1; dim >= 0; --dim) {
      if (shares && args.repeats[dim]) order_[place++] = dim;
    }
    for (int dim = 0; dim < args.dims; ++dim) {
      if (!shares || !args.repeats[dim]) order_[place++] = dim;
    }
  }

  Tile operator[](int64_t index) const {
    Tile tile{args_.dims};
    for (int place = 0; place < args_.dims; ++place) {
      const int dim = order_[place];
      tile.origin[dim] = index % counts_[dim] * extents_[dim];
      tile.extents[dim] = std::min(extents_[dim], args_.sizes[dim] - tile.origin[dim]);
      index /= counts_[dim];
    }
    return tile;
  }

  int64_t runs = 1, tiles_per_run = 1, tile_elements = 1;

 private:
  const Args& args_;
  Extents extents_, counts_;
  std::array<int, kMaxDims> order_;
};

template <class T>
struct FlatArrays {
  const T* inputs[3];
  T* outputs[2];
  Accumulator<T>* sums;  // takes the summed gradient
};

template <class T, bool kBackward, template <class> class Width>
int64_t compute(const Args& args, const FlatArrays<T> arrays, int64_t at, int64_t count) {
  using Values = Width<T>;
  using Sums = Width<Accumulator<T>>;
  [[maybe_unused]] const bool maximum = args.maximum;
  const bool split_ties = args.split_ties;
  const int summed = args.summed;
  for (; at + Values::kCount <= count; at += Values::kCount) {
    const auto x = Values::load(arrays.inputs[kX] + at);
    const auto y = Values::load(arrays.inputs[kY] + at);
    if constexpr (kBackward) {
      const auto grad = Values::load(arrays.inputs[kGrad] + at);
      const auto [dx, dy] = gradients(x, y, grad, split_ties).of;
      if (arrays.outputs[kX] != nullptr) Values::store(arrays.outputs[kX] + at, dx);
      if (arrays.outputs[kY] != nullptr) Values::store(arrays.outputs[kY] + at, dy);
      if (summed == kNone) continue;
      Sums::store(arrays.sums + at, Sums::load(arrays.sums + at) + (summed == kX ? dx : dy));
    } else {
      Values::store(arrays.outputs[0] + at, extremum(x, y, maximum));
    }
  }
  return at;
}

template <class T>
constexpr int64_t kCapacity = kBufferBytes / sizeof(Accumulator<T>);

// One thread's buffers.
template <class T, bool kBackward>
class TileWorker {
 public:
  explicit TileWorker(const Args& args) : args_(args) {
    pack_strides(args.dims, args.sizes, nullptr, output_strides_);
  }

  // Adds the summed gradient, element by element, to `sums`.
  void process(const Tile& tile, Accumulator<T>* sums = nullptr) {
    Extents packed{};
    const int64_t count = pack_strides(tile.dims, tile.extents.data(), nullptr, packed);
    FlatArrays<T> arrays{.sums = sums};
    for (int input = 0; input < (kBackward ? 3 : 2); ++input) {
      arrays.inputs[input] = flat_input(input, tile, packed);
    }
    const bool in_place = tile.is_flat(output_strides_.data());
    const auto place_of = [&](int side) {
      return static_cast<T*>(args_.outputs[side]) + tile.offset(output_strides_.data());
    };
    for (const int side : {kX, kY}) {
      if (args_.outputs[side] == nullptr || side == args_.summed) continue;
      arrays.outputs[side] = in_place ? place_of(side) : outputs_[side];
    }
    const int64_t done = compute<T, kBackward, Lanes>(args_, arrays, 0, count);
    compute<T, kBackward, OneLane>(args_, arrays, done, count);
    for (const int side : {kX, kY}) {
      if (in_place || arrays.outputs[side] == nullptr) continue;
      copy_tile(tile, place_of(side), output_strides_, outputs_[side], packed.data());
    }
  }

 private:
  const T* flat_input(int index, const Tile& tile, const Extents& packed) {
    const Input& input = args_.inputs[index];
    const T* source = static_cast<const T*>(input.data) + tile.offset(input.strides);
    if (tile.is_flat(input.strides)) return source;
    Copy& copy = copies_[index];
    if (copy.source != source || copy.extents != tile.extents) {
      copy_tile(tile, inputs_[index], packed, source, input.strides);
      copy = {source, tile.extents};
    }
    return inputs_[index];
  }

  struct Copy {
    const T* source;
    Extents extents;
  };

  const Args& args_;
  Extents output_strides_{};
  Copy copies_[3] = {};
  alignas(64) T inputs_[3][kCapacity<T>];
  alignas(64) T outputs_[2][kCapacity<T>];
};

// Sums a tile of `sums` over the repeating dimensions, and adds that to `totals`.
template <class Sum>
void fold(const Tile& tile, const Sum* sums, Total<Sum>* totals, const Extents& total_strides) {
  Extents packed{};
  pack_strides(tile.dims, tile.extents.data(), nullptr, packed);
  const int64_t count = tile.extents[0];
  const bool to_one = total_strides[0] == 0;
  tile.for_each_line(total_strides.data(), packed.data(), [=](int64_t to, int64_t from) {
    if (to_one) {
      Total<Sum> total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t at = 0; at < count; ++at) total += sums[from + at];
      totals[to] += total;
    } else {
#pragma omp simd
      for (int64_t at = 0; at < count; ++at) totals[to + at] += sums[from + at];
    }
  });
}

// Processes tiles [begin, end) of one run, and writes what they add to the summed gradient.
template <class T, class To>
void sum_tiles(const Args& args, const Tiling& tiling, TileWorker<T, true>& worker, int64_t begin,
               int64_t end, To* gradient, const Extents& gradient_strides) {
  alignas(64) Accumulator<T> sums[kCapacity<T>];
  alignas(64) Total<T> totals[kCapacity<T>];
  Tile tile = tiling[begin];
  Extents total_strides{};
  std::fill_n(totals, pack_strides(args.dims, tile.extents.data(), args.repeats, total_strides), 0);
  while (begin < end) {
    const Tile first = tile;
    const int64_t stop = std::min(end, begin + kTilesPerFloatSum);
    std::fill_n(sums, tiling.tile_elements, 0);
    while (begin < stop && tile.extents == first.extents) {
      worker.process(tile, sums);
      if (++begin < end) tile = tiling[begin];
    }
    fold(first, sums, totals, total_strides);
  }
  for (int dim = 0; dim < args.dims; ++dim) {
    if (args.repeats[dim]) tile.extents[dim] = 1;
  }
  copy_tile(tile, gradient + tile.offset(gradient_strides.data()), gradient_strides, totals,
            total_strides.data());
}

// Where runs are few, each is cut into slices, whose totals are added afterwards.
template <class T>
void run_summing(const Args& args) {
  const Tiling tiling(args, kCapacity<T>);
  const int64_t slices = std::min(ceil_div(kSlicesWanted, tiling.runs),
                                  ceil_div(tiling.tiles_per_run, kTilesPerSlice));
  Extents strides{};
  const int64_t count = pack_strides(args.dims, args.sizes, args.repeats, strides);
  T* gradient = static_cast<T*>(args.outputs[args.summed]);
  auto* partials = static_cast<Total<T>*>(
      slices == 1 ? nullptr : args.allocate_scratch(slices * count * sizeof(Total<T>)));

  const int64_t slice_bytes = tiling.tiles_per_run / slices * tiling.tile_elements * sizeof(T);
  at::parallel_for(
      0, slices * tiling.runs, kBytesPerThread / slice_bytes + 1, [&](int64_t begin, int64_t end) {
        TileWorker<T, true> worker(args);
        for (int64_t item = begin; item < end; ++item) {
          const int64_t slice = item / tiling.runs;
          const auto bound = [&](int64_t index) {
            return item % tiling.runs * tiling.tiles_per_run +
                   tiling.tiles_per_run * index / slices;
          };
          const auto sum_into = [&](auto* to) {
            sum_tiles(args, tiling, worker, bound(slice), bound(slice + 1), to, strides);
          };
          slices == 1 ? sum_into(gradient) : sum_into(partials + slice * count);
        }
      });
  if (slices == 1) return;
  for (int64_t slice = 1; slice < slices; ++slice) {
    for (int64_t at = 0; at < count; ++at) partials[at] += partials[slice * count + at];
  }
  std::copy_n(partials, count, gradient);
}

template <class T, bool kBackward>
void run(const Args& args) {
  if constexpr (kBackward) {
    if (args.summed != kNone) return run_summing<T>(args);
  }
  const Tiling tiling(args, kCapacity<T>);
  const int64_t grain = kBytesPerThread / (tiling.tile_elements * sizeof(T));
  at::parallel_for(0, tiling.runs * tiling.tiles_per_run, 2 * grain,
                   [&](int64_t begin, int64_t end) {
                     TileWorker<T, kBackward> worker(args);
                     for (int64_t index = begin; index < end; ++index)
                       worker.process(tiling[index]);
                   });
}

}  // namespace
}  // namespace minmax

template <>
void cpu_kernel<kIsa>(const minmax::Args& args) {
  minmax::dispatch(args, [&]<class T>(T, auto backward) { minmax::run<T, backward>(args); });
}

}  // namespace torch_ext
