// Chooses the dimension that GPU threads step along, and the length of a step.
#pragma once

#include <algorithm>
#include <numeric>

#include "minmax/kernels.h"

namespace torch_ext::minmax {

constexpr int64_t kPacksPerSector = 2;
constexpr int64_t kPacksPerCacheLine = 8;

// The output as [outer, size, inner] around the dimension that threads step along.
struct StepDim {
  int dim;  // kNone for the whole output as one dimension
  int64_t outer, size, inner;
};

// The broadcast dimension that allows the most steps, with packs aligned if possible.
inline StepDim choose_step_dim(const Args& args, int64_t pack) {
  const int64_t count =
      std::accumulate(args.sizes, args.sizes + args.dims, int64_t{1}, std::multiplies());
  StepDim best{kNone, 1, count, 1};
  int64_t best_score = args.summed == kNone ? 0 : -1;
  int64_t inner = 1;
  for (int dim = 0; dim < args.dims; inner *= args.sizes[dim++]) {
    if (!args.broadcast[dim]) continue;
    const int64_t segment = inner * args.sizes[dim];
    const int64_t steps = std::min(args.sizes[dim], segment / (kPacksPerCacheLine * pack) + 1);
    const bool aligned =
        segment % pack == 0 || segment == count || (dim == 0 && args.summed != kNone);
    const int64_t score = aligned ? steps : 0;
    if (score <= best_score) continue;
    best = {dim, count / segment, args.sizes[dim], inner};
    best_score = score;
  }
  return best;
}

// How many positions along that dimension a period covers. Periods are whole packs, and
// whole cache lines where they are long.
inline int64_t positions_per_period(const StepDim& step_dim, int64_t pack, int64_t steps) {
  const int64_t fewest_packs =
      std::clamp(step_dim.size * step_dim.inner / (4 * pack), kPacksPerSector, kPacksPerCacheLine);
  int64_t wanted = std::max(step_dim.size / steps, ceil_div(fewest_packs * pack, step_dim.inner));
  const auto granule_of = [&](int64_t elements) {
    return elements / std::gcd(step_dim.inner, elements);
  };
  const int64_t line = granule_of(kPacksPerCacheLine * pack);
  const int64_t granule = wanted >= 4 * line ? line : granule_of(pack);
  wanted = std::max(wanted / granule, int64_t{1}) * granule;
  return std::min(wanted, step_dim.dim == 0 ? round_up(step_dim.size, pack) : step_dim.size);
}

}  // namespace torch_ext::minmax
