// How one CPU sweep cuts the [rows, classes] logits into tiles, and shares those out.
//
// The longer axis is the outer loop, and the parallel one: each worker gets a range of it. For each
// block of that range, the worker visits every block of the inner axis, whose vectors are packed
// once for all workers.
//
// The workers' own arrays have a limit. To keep to it, the blocks get shorter, workers form teams
// that share their gradient sums for the inner axis, and at last there are fewer workers.
#pragma once

#include <unistd.h>

#include "cpu/parallel.h"
#include "fc_softmax/cpu/kernels.h"
#include "fc_softmax/cpu/memory.h"
#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

struct Tile {
  Range rows;
  Range classes;
};

// The rows or the classes.
struct Axis {
  Matrix matrix;
  int64_t count;
  int64_t block;
  int64_t step;  // GEMMs take blocks that are padded to a multiple of this
  bool is_outer;

  int64_t blocks() const { return ceil_div(count, block); }

  // How many of its vectors one worker holds at a time.
  int64_t held() const { return round_up(is_outer ? std::min(block, count) : count, step); }
};

// What is to be computed. It leaves the ignored rows out, so a row is a place among the others.
struct Problem : CpuSweepArgs {
  Problem(const CpuSweepArgs& args, Scratch& scratch) : CpuSweepArgs(args) {
    row_count -= std::count(columns, columns + row_count, kIgnored);
    if (row_count == args.row_count) return;
    auto* ids = scratch.take<int64_t>(row_count);
    auto* counted = scratch.take<int64_t>(row_count);
    for (int64_t row = 0, place = 0; row < args.row_count; ++row) {
      if (columns[row] == kIgnored) continue;
      ids[place] = row;
      counted[place++] = columns[row];
    }
    input.row_ids = ids;
    columns = counted;
  }

  // The place of a row among the op's rows.
  int64_t source_row(int64_t row) const {
    return input.row_ids != nullptr ? input.row_ids[row] : row;
  }
};

constexpr int64_t kRunningStats = 5;  // the fields of RowStats that forward's workers hold per row

template <class Gemm>
class Plan {
  using A = typename Gemm::Acc;
  static constexpr int64_t kPerLine = kCacheLine / sizeof(A);

 public:
  // A `class_block` of zero leaves the choice to the plan.
  Plan(const Problem& problem, Phase phase, int64_t class_block = 0)
      : problem(problem),
        width(round_up(problem.features, kLanes<A>)),
        stride(stride_for(problem.features)),
        rows{problem.input, problem.row_count, 0, Gemm::kMStep},
        classes{problem.weight, problem.class_count, 0, kLanes<A>},
        uses_gemv(Gemm::kVnni == 1 && !problem.compares_targets && rows.count <= kMaxGemvRows &&
                  rows.count <= 1 + problem.features / kGemvFeaturesPerRow) {
    rows.is_outer = classes.count <= rows.count;
    classes.is_outer = !rows.is_outer;

    // The addends stand for the work that is no multiplication.
    const int64_t work = (rows.count + 8) * (classes.count + 16) * (problem.features + 16);
    const int64_t threads =
        std::clamp<int64_t>(work / kMultiplicationsPerThread, 1, at::get_num_threads());
    const int64_t longest = longest_block(threads);
    const int64_t cached = cached_class_block();
    rows.block = std::min(phase == Phase::Forward ? kForwardTileLogits / cached : kBackwardRowBlock,
                          longest);
    // Blocks are evened out, as a short last one would have no time to prefetch the next.
    if (rows.count > rows.block) rows.block = even_block(rows, rows.blocks());
    classes.block =
        class_block > 0 ? class_block : choose_class_block(threads, std::min(longest, cached));
    tile_stride = stride_for(classes.block);
    worker_bytes_ = worker_bytes(phase, rows.block, classes.block);
    const int64_t affordable = std::max<int64_t>(problem.scratch_bytes / worker_bytes_, 1);
    workers = std::min({threads, share_steps(), affordable});
  }

  const Axis& outer() const { return rows.is_outer ? rows : classes; }
  const Axis& inner() const { return rows.is_outer ? classes : rows; }

  // The part of an axis that a worker covers.
  Range share(const Axis& axis, int64_t worker) const {
    if (!axis.is_outer) return {0, axis.count};
    const auto bound = [&](int64_t index) {
      return std::min(axis.count, share_steps() * index / workers * share_step());
    };
    return {bound(worker), bound(worker + 1)};
  }

  // How many outer blocks the largest share has.
  int64_t blocks_per_share() const {
    return ceil_div(ceil_div(share_steps(), workers) * share_step(), outer().block);
  }

  // Makes the teams as small as the limit allows, if each needs this much for the inner axis.
  void form_teams(int64_t bytes) {
    const int64_t block_bytes = bytes / inner().blocks();  // a part of worker_bytes_
    const int64_t room = problem.scratch_bytes - workers * (worker_bytes_ - block_bytes);
    const int64_t teams = 1 + std::max<int64_t>(room, 0) / std::max<int64_t>(bytes, 1);
    team_size = std::min(ceil_div(workers, teams), inner().blocks());
  }

  // The members of a team go round the inner axis this many blocks apart.
  int64_t spacing() const { return inner().blocks() / team_size; }

  // Of whole registers, in one step of the GEMM's inner loop; see Prefetcher.
  int64_t fmas_per_step() const { return uses_gemv ? 1 : kMicroRows * kMicroRegisters; }

  const Problem& problem;
  int64_t width;        // the features, padded to whole registers
  int64_t stride;       // between the vectors in the sweep's own arrays
  int64_t tile_stride;  // between the rows of a tile
  Axis rows;
  Axis classes;
  bool uses_gemv;  // for the logits; see gemm/operands.h
  int64_t workers;
  int64_t team_size = 1;

 private:
  // Rows that lie a large power of two apart would compete for a few of the cache's sets.
  static int64_t stride_for(int64_t count) {
    constexpr int64_t kLine = kPerLine * Gemm::kVnni;
    const int64_t padded = round_up(count, kLine);
    return padded % (8 * kPerLine) == 0 ? padded + kLine : padded;
  }

  static int64_t even_block(const Axis& axis, int64_t blocks) {
    return round_up(ceil_div(axis.count, blocks), kBlockStep);
  }

  // Shares begin at multiples of this. Kept exponentials need whole blocks of classes.
  int64_t share_step() const { return rows.is_outer ? kBlockStep : classes.block; }
  int64_t share_steps() const { return ceil_div(outer().count, share_step()); }

  // About what one worker holds, with sums for one block of the inner axis.
  int64_t worker_bytes(Phase phase, int64_t row_block, int64_t class_block) const {
    const int64_t tile_rows = std::min(row_block, rows.count);
    const int64_t tile_classes = round_up(std::min(class_block, classes.count), kBlockStep);
    const int64_t outer_vectors = rows.is_outer ? tile_rows : tile_classes;
    int64_t values = 2 * tile_rows * tile_classes;  // the tile, and its 16-bit copy
    if (phase == Phase::Forward) {
      const int copies = int{!uses_gemv} + int{outer().matrix.column_stride != 1};
      values +=
          copies * outer_vectors * stride + kRunningStats * round_up(rows.held() + 1, kPerLine);
    } else {  // the sums of both axes, and two packed copies of the outer block
      values += (tile_rows + tile_classes + 2 * outer_vectors) * stride + kPerLine;
    }
    return values * sizeof(A);
  }

  // Within the limit for backward, which needs more memory and has to use forward's class blocks.
  int64_t longest_block(int64_t threads) const {
    int64_t block = kMaxClassBlock;
    while (block > kMinBlock &&
           threads * worker_bytes(Phase::Backward, block, block) > problem.scratch_bytes) {
      block -= kMinBlock;
    }
    return block;
  }

  int64_t cached_class_block() const {
    static const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    const int64_t fitting = cache_bytes / int64_t{sizeof(A)} / (width + kTileValuesPerClass);
    return std::clamp(fitting / kCachedClassStep * kCachedClassStep, kMinCachedClassBlock,
                      kMaxClassBlock);
  }

  int64_t choose_class_block(int64_t threads, int64_t longest) const {
    if (uses_gemv) {
      const int64_t fitting = kGemvBlockBytes / std::max<int64_t>(width * sizeof(A), 1);
      longest = std::clamp(fitting / kBlockStep * kBlockStep, kBlockStep, longest);
    }
    const int64_t blocks = ceil_div(classes.count, longest);
    if (!classes.is_outer) return even_block(classes, blocks);
    int64_t block = even_block(classes, round_up(blocks, threads));
    const auto idle = [&] { return round_up(classes.count, block * threads) - classes.count; };
    while (block > kMinBalancedBlock && idle() > classes.count / kClassesPerIdle)
      block -= kBlockStep;
    return block;
  }

  int64_t worker_bytes_;
};

// Calls body(range) in parallel, for parts of `count` vectors that begin at whole registers.
template <class Body>
void for_vector_ranges(int64_t count, int64_t features, const Body& body) {
  const int64_t work = count * (features + 32) * sizeof(float);  // 32 for the work per vector
  cpu::parallel_for(ceil_div(count, kBlockStep), work, [&](int64_t begin, int64_t end) {
    body(Range{begin * kBlockStep, std::min(end * kBlockStep, count)});
  });
}

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
