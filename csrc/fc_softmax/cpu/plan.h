// How one CPU sweep is cut up.
//
// The rows and the classes are its two sides. The short side is prepared once, for all threads. The
// long side is shared out, and each thread takes its share piece by piece past the short side.
//
// The threads' own arrays have a limit. To keep to it, the pieces get shorter, threads form teams
// that share their sums over the short side, and at last fewer threads work.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ArrayRef.h>

#include <cstring>

#include "fc_softmax/cpu/kernels.h"
#include "fc_softmax/cpu/memory.h"
#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  Range piece_at(int64_t first, int64_t piece) const {
    return {first, std::min(first + piece, end)};
  }
};

inline bool is_column_major(const Matrix& matrix) {
  return matrix.column_stride != 1 && matrix.row_stride == 1 && matrix.row_ids == nullptr;
}

struct Side {
  Matrix matrix;
  int64_t count;
  int64_t piece;
  int64_t step;  // the products take pieces padded to a multiple of this
  bool is_long;

  int64_t pieces() const { return ceil_div(count, piece); }

  // How many of its vectors one thread holds at a time.
  int64_t held() const { return round_up(is_long ? std::min(piece, count) : count, step); }
};

constexpr int64_t kRunningStats = 4;  // the fields of RowStats that forward's threads hold per row

// Ignored rows are dropped here: from now on, a row is a place among the others.
template <class Products>
class Plan {
  using A = typename Products::Acc;
  using Kept = typename Products::Kept;
  static constexpr int64_t kPerLine = kCacheLine / sizeof(A);

 public:
  Plan(const TileSweep& sweep, Phase phase, int64_t block_rows, Scratch& scratch)
      : sweep(sweep),
        features(sweep.features),
        width(round_up(features, kLanes<A>)),
        pitch(pitch_for(features)),
        rows{sweep.input, sweep.rows, block_rows, Products::kRowStep},
        classes{sweep.weight, sweep.classes, 0, kLanes<A>},
        columns(sweep.columns) {
    drop_ignored_rows(scratch);
    const bool few = rows.count <= kThinRows && Products::kPerUnit == 1;
    thin_transposed = few && is_column_major(sweep.weight);
    thin = few && !thin_transposed && rows.count <= 1 + features / 16;
    rows.is_long = classes.count <= rows.count;
    classes.is_long = !rows.is_long;

    constexpr int64_t kWorthAThread = 400'000;  // multiplications, or their equal in other work
    const int64_t work = (rows.count + 8) * (classes.count + 16) * (features + 16);
    const int64_t threads = std::clamp<int64_t>(work / kWorthAThread, 1, at::get_num_threads());
    const int64_t longest = longest_piece(threads);
    rows.piece = std::min(block_rows, longest);
    if (rows.count > rows.piece) {  // a thin last block would have no time to fetch the next
      rows.piece = round_up(ceil_div(rows.count, rows.pieces()), kTileStep);
    }
    classes.piece = tile_size(threads, longest);
    const bool keeps = sweep.kept_bytes > kKeptHeaderBytes && agree_with_kept(phase);
    block_pitch = pitch_for(classes.piece);
    tiles_ = classes.pieces();
    thread_bytes_ = thread_bytes(phase, rows.piece, classes.piece);
    const int64_t affordable = std::max<int64_t>(sweep.thread_scratch_bytes / thread_bytes_, 1);
    workers = std::min({threads, shares(), affordable});

    const int64_t row_bytes = classes.piece * sizeof(Kept) + sizeof(A);
    const int64_t room = keeps ? sweep.kept_bytes - kKeptHeaderBytes : 0;
    kept_tiles_ = std::min(tiles_, room / std::max<int64_t>(rows.count * row_bytes, 1));
  }

  const Side& long_side() const { return rows.is_long ? rows : classes; }
  const Side& short_side() const { return rows.is_long ? classes : rows; }

  // The part of a side that a worker covers.
  Range share(const Side& side, int64_t worker) const {
    if (!side.is_long) return {0, side.count};
    const auto bound = [&](int64_t index) {
      return std::min(side.count, shares() * index / workers * share_step());
    };
    return {bound(worker), bound(worker + 1)};
  }

  // How many pieces of the long side the largest share has.
  int64_t pieces_per_share() const {
    return ceil_div(ceil_div(shares(), workers) * share_step(), long_side().piece);
  }

  // Makes the teams as small as the limit allows, if each needs this much for the short side.
  void form_teams(int64_t bytes) {
    const int64_t piece_bytes = bytes / short_side().pieces();  // a part of thread_bytes_
    const int64_t room = sweep.thread_scratch_bytes - workers * (thread_bytes_ - piece_bytes);
    const int64_t teams = 1 + std::max<int64_t>(room, 0) / std::max<int64_t>(bytes, 1);
    team_size = std::min(ceil_div(workers, teams), short_side().pieces());
  }

  // The members of a team go round the short side this many pieces apart.
  int64_t spacing() const { return short_side().pieces() / team_size; }

  // The place of a row among the op's rows.
  int64_t source_row(int64_t row) const {
    return rows.matrix.row_ids != nullptr ? rows.matrix.row_ids[row] : row;
  }

  // Under a softcap, the exponentials are kept times its slope.
  struct KeptBlock {
    Kept* exponentials;  // [rows, classes.piece], or null if the tile is not kept
    A* maxima;           // what each row's exponentials are relative to
  };

  // Kept tiles are spread evenly, so that every thread has as many to recompute.
  KeptBlock kept(int64_t first_row, int64_t first_class) const {
    if (kept_tiles_ == 0) return {};
    const int64_t tile = first_class / classes.piece;
    const int64_t place = keeps_all() ? tile : tile * kept_tiles_ / tiles_;
    if (!keeps_all() && (tile + 1) * kept_tiles_ / tiles_ == place) return {};
    A* maxima = static_cast<A*>(sweep.kept) + kPerLine;
    A* after = maxima + round_up(kept_tiles_ * rows.count, kPerLine);
    const int64_t row = place * rows.count + first_row;
    return {reinterpret_cast<Kept*>(after) + row * classes.piece, maxima + row};
  }

  bool keeps_all() const { return kept_tiles_ == tiles_; }

  const TileSweep& sweep;
  int64_t features;
  int64_t width;  // the features, padded to whole vectors
  int64_t pitch;  // from one prepared vector to the next
  int64_t block_pitch;
  Side rows;
  Side classes;
  const int64_t* columns;
  bool thin;             // the logits are dot products with the weight where it lies
  bool thin_transposed;  // the rows' gradients are, as the weight lies transposed
  int64_t workers;
  int64_t team_size = 1;

 private:
  // Rows that lie a large power of two apart would compete for a few of the cache's sets.
  static int64_t pitch_for(int64_t count) {
    constexpr int64_t kLine = kPerLine * Products::kPerUnit;
    const int64_t padded = round_up(count, kLine);
    return padded % (8 * kLine / Products::kPerUnit) == 0 ? padded + kLine : padded;
  }

  int64_t share_step() const { return rows.is_long ? kTileStep : classes.piece; }
  int64_t shares() const { return ceil_div(long_side().count, share_step()); }

  // Backward may run with other threads, strides or products, so the kept bytes describe
  // themselves.
  bool agree_with_kept(Phase phase) {
    std::array<int64_t, 2> header{classes.piece, sizeof(Kept)};
    if (phase == Phase::Forward) {
      std::memcpy(sweep.kept, header.data(), sizeof(header));
    } else {
      std::memcpy(header.data(), sweep.kept, sizeof(header));
      classes.piece = header[0];
    }
    return header[1] == sizeof(Kept);
  }

  // About what one thread holds, with sums for one piece of the short side.
  int64_t thread_bytes(Phase phase, int64_t row_piece, int64_t class_piece) const {
    const int64_t block_rows = std::min(row_piece, rows.count);
    const int64_t block_classes = round_up(std::min(class_piece, classes.count), kTileStep);
    const int64_t long_vectors = rows.is_long ? block_rows : block_classes;
    int64_t values = 2 * block_rows * block_classes;  // the block, and its 16-bit forms
    if (phase == Phase::Forward) {
      const int forms = int{!thin} + int{long_side().matrix.column_stride != 1};
      values += forms * long_vectors * pitch + kRunningStats * round_up(rows.held() + 1, kPerLine);
    } else {  // the sums of both sides, and the long one's two forms
      values += (block_rows + block_classes + 2 * long_vectors) * pitch + kPerLine;
    }
    return values * sizeof(A);
  }

  // Backward needs the most, and has to use forward's tiles.
  int64_t longest_piece(int64_t threads) const {
    constexpr int64_t kStep = 2 * kTileStep;  // with shorter pieces, the products are too slow
    int64_t piece = kTileClasses;
    while (piece > kStep &&
           threads * thread_bytes(Phase::Backward, piece, piece) > sweep.thread_scratch_bytes) {
      piece -= kStep;
    }
    return piece;
  }

  int64_t tile_size(int64_t threads, int64_t longest) const {
    constexpr int64_t kThinTileBytes = 32 << 10;  // stays in the first-level cache
    const int64_t fitting = kThinTileBytes / std::max<int64_t>(width * sizeof(A), 1);
    const int64_t most =
        thin ? std::clamp(fitting / kTileStep * kTileStep, kTileStep, longest) : longest;
    int64_t tiles = ceil_div(classes.count, most);
    if (classes.is_long) tiles = round_up(tiles, threads);
    return round_up(ceil_div(classes.count, tiles), kTileStep);
  }

  void drop_ignored_rows(Scratch& scratch) {
    rows.count -= std::count(columns, columns + sweep.rows, kIgnored);
    if (rows.count == sweep.rows) return;
    auto* ids = scratch.take<int64_t>(rows.count);
    auto* counted = scratch.take<int64_t>(rows.count);
    for (int64_t row = 0, place = 0; row < sweep.rows; ++row) {
      if (columns[row] == kIgnored) continue;
      ids[place] = row;
      counted[place++] = columns[row];
    }
    rows.matrix.row_ids = ids;
    columns = counted;
  }

  int64_t thread_bytes_;
  int64_t tiles_;
  int64_t kept_tiles_;
};

// Calls body(range) for parts of [0, count), on several threads if the vectors are many and wide.
template <class Body>
void for_vector_ranges(int64_t count, int64_t features, const Body& body) {
  constexpr int64_t kWorthAThread = 32 << 10;  // elements
  const int64_t grain = kWorthAThread / (kTileStep * (features + 32)) + 1;
  at::parallel_for(0, ceil_div(count, kTileStep), 2 * grain, [&](int64_t begin, int64_t end) {
    body(Range{begin * kTileStep, std::min(end * kTileStep, count)});
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
