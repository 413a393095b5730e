#include "fc_softmax/loss/planner.h"

#include "fc_softmax/sampling/sample.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr int64_t kRangeStep = 128;  // ranges are whole tiles of classes

// A frozen layer's block of rows costs no memory per class, so it can be longer.
constexpr int64_t kFrozenBlockFactor = 4;
// Up to this many blocks' worth of rows, cutting them saves little and costs speed.
constexpr int64_t kKeptBlocks = 2;
// A 16-bit weight's gradient is summed in float32. The default workspace allows this multiple of
// itself for that.
constexpr int64_t kSumsPerWorkspace = 2;

// What only some ranks say, or have, must not decide.
std::optional<BlockSizes> common_block_sizes(const Group& group, const at::Tensor& weight,
                                             Options options, bool default_workspace) {
  options.needs_correct = true;
  options.default_workspace = default_workspace;
  return Sweep::on(weight.device()).block_sizes(weight, options, group.size() > 1);
}

}  // namespace

int64_t classes_per_range(const Group& group, int64_t rows, const at::Tensor& weight,
                          const Options& options) {
  const auto sizes = common_block_sizes(group, weight, options, options.default_workspace);
  if (!sizes) return options.total_classes;  // a stored program, planned for another card
  const int64_t bytes =
      std::min(sizes->free_bytes / 2, static_cast<int64_t>(options.workspace_bytes));
  const int64_t steps = bytes / (std::max(rows, kBlockRowStep) * sizes->logit_bytes * kRangeStep);
  return std::max<int64_t>(steps, 1) * kRangeStep;
}

void plan_schedule(const Group& group, const at::Tensor& weight, Call& call) {
  Options& options = call.options;
  const Agreement& agreed = call.agreed;
  const bool is_frozen = !agreed.layer_grad && !options.margins_grad;
  if (!options.any_grad() || (options.reduction == LossReduction::None && !is_frozen)) return;
  const Sweep& sweep = Sweep::on(weight.device());
  const std::optional<BlockSizes> sizes =
      common_block_sizes(group, weight, options, agreed.default_workspace);
  const int64_t classes = sample_share(ceil_div(options.total_classes, group.size()), options);
  if (!sizes || classes == 0) return;

  const int64_t row_bytes = classes * sizes->logit_bytes;
  const bool is_default = agreed.default_workspace;
  const int64_t cap = agreed.workspace_bytes;
  const int64_t sums_bytes = agreed.layer_grad && weight.element_size() == 2
                                 ? classes * weight.sym_size(1).guard_int(__FILE__, __LINE__) * 4
                                 : 0;
  const int64_t room = is_default ? cap : cap - sums_bytes;
  // Label smoothing's term is no multiple of the exponentials' sums.
  const bool sums_classes = is_frozen && options.formula.label_smoothing == 0;
  const int64_t free_rows = sizes->free_bytes / (row_bytes + sizes->row_bytes);
  const int64_t wanted = sums_classes
                             ? std::min(kFrozenBlockFactor * sizes->rows,
                                        sizes->free_bytes / std::max<int64_t>(sizes->row_bytes, 1))
                             : free_rows;
  const int64_t fitting = room / (sums_classes ? sizes->logit_bytes * kRangeStep : row_bytes);
  const int64_t block =
      std::min(std::max(sizes->rows, wanted), fitting) / kBlockRowStep * kBlockRowStep;
  if (block < sizes->least_rows || sums_bytes > kSumsPerWorkspace * cap) return;

  // A cap that holds all logits asks for no saving.
  int64_t kept_rows = cap / row_bytes;
  if (is_default) {
    const int64_t cheap = sums_classes ? free_rows : std::max(free_rows, kKeptBlocks * sizes->rows);
    kept_rows = std::min(kept_rows, cheap + sums_bytes / row_bytes);
  }
  // A branch on symbolic rows would fix them in a trace. Few rows simply make one block.
  if (call.planned_rows && *call.planned_rows <= kept_rows) return;
  if (is_default && group.size() == 1 && sweep.affordable(sums_bytes, weight) < sums_bytes) return;
  options.block_rows = block;
  options.sums_classes = sums_classes;
}

}  // namespace torch_ext::fc_softmax
