// The CPU's sweep: hands tensors to the kernels. This folder is compiled once, and not for each
// instruction set.
#include <ATen/Parallel.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cpu/host/onednn.h"
#include "fc_softmax/cpu/kernels.h"
#include "fc_softmax/sweep.h"

namespace torch_ext::fc_softmax {
namespace {

bool allows_bfloat16_gemm(const Options& options, const c10::SymInt& features) {
  return options.gemm_dtype == ScalarType::BFloat16 && features >= kMinBfloat16Features &&
         has_bfloat16_gemm();
}

// With the kept exponentials, this stays below eager PyTorch's peak, which is three times the
// logits, or the logits and the gradients.
int64_t thread_scratch_bytes(const SweepInputs& inputs) {
  const Options& options = inputs.options;
  const int64_t logits = inputs.rows() * inputs.classes();
  const int64_t gradients =
      ((options.input_grad ? inputs.rows() : 0) + (options.weight_grad ? inputs.classes() : 0)) *
      inputs.features();
  const auto entry_bytes = static_cast<int64_t>(c10::elementSize(options.gemm_dtype));
  return std::clamp((logits + gradients / 4) * entry_bytes, kMinScratchBytes,
                    2 * kMinScratchBytes + at::get_num_threads() * kScratchBytesPerThread);
}

CpuSweepArgs describe(const SweepInputs& inputs) {
  const Options& options = inputs.options;
  const bool narrow = (inputs.rows() > kMaxGemvRows || inputs.compares_targets) &&
                      allows_bfloat16_gemm(options, inputs.features());
  return {.input = matrix_of(inputs.input),
          .columns = inputs.columns.const_data_ptr<int64_t>(),
          .margins = data_or_null(inputs.margins),
          .listed = static_cast<const int64_t*>(data_or_null(inputs.listed)),
          .listed_values = data_or_null(inputs.listed_values),
          .list_size = inputs.listed.defined() ? inputs.listed.size(1) : 0,
          .row_count = inputs.rows(),
          .weight = matrix_of(inputs.weight, inputs.sample),
          .bias = data_or_null(inputs.bias),
          .class_weight = data_or_null(inputs.class_weight),
          .correction = data_or_null(inputs.correction),
          .class_count = inputs.classes(),
          .features = inputs.features(),
          .formula = options.formula,
          .gemm_dtype = narrow ? ScalarType::BFloat16 : options.accumulator_dtype(),
          .kept = data_or_null(inputs.kept),
          .kept_bytes = inputs.kept.defined() ? inputs.kept.numel() : 0,
          .scratch_bytes = thread_scratch_bytes(inputs),
          .compares_targets = inputs.compares_targets};
}

class CpuSweep final : public Sweep {
 public:
  c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                         const at::Tensor& weight, const Options& options) const override {
    if (!options.any_grad()) return 0;
    const c10::SymInt features = weight.sym_size(1);
    const bool narrow = allows_bfloat16_gemm(options, features);
    const auto wide_bytes = static_cast<int64_t>(c10::elementSize(options.accumulator_dtype()));
    // A few rows take GEMVs and keep wide exponentials. A branch would fix the rows in a trace.
    const c10::SymInt column_bytes =
        narrow ? (rows + rows.min(kMaxGemvRows)) * (wide_bytes / 2) : rows * wide_bytes;
    // In columns: room for the last block's padding, and for the maxima of blocks however short.
    const c10::SymInt spare = classes.min(kMaxClassBlock) + classes / kBlockStep + 2 * kBlockStep;
    const c10::SymInt all = column_bytes * (classes + spare) + kKeptHeaderBytes;
    auto limit = c10::SymInt(static_cast<int64_t>(options.workspace_bytes));
    if (features < kMinKeptFeatures) limit = limit.min((classes * features).max(1 << 20));
    return all.min(limit);
  }

  std::optional<BlockSizes> block_sizes(const at::Tensor& weight, const Options& options,
                                        bool /*on_any_card*/) const override {
    const int64_t features = weight.sym_size(1).guard_int(__FILE__, __LINE__);
    if (features < kMinKeptFeatures) return std::nullopt;
    // Not by this CPU's instructions, as ranks on unlike machines have to agree.
    const auto logit_bytes = static_cast<int64_t>(c10::elementSize(options.accumulator_dtype()));
    return BlockSizes{logit_bytes, kFreeKeptBytes, kRowsPerBlock, kLeastRowsPerBlock,
                      kRowCopies * features * logit_bytes};
  }

  void prepare(SweepInputs& inputs, const TargetColumns& targets,
               const at::Tensor& stats) const override {
    auto* columns = inputs.columns.data_ptr<int64_t>();
    for (int64_t row = 0, rows = inputs.rows(); row < rows; ++row) columns[row] = targets.find(row);
    dispatch_floating(stats.scalar_type(), [&]<class T>(T /*type*/) {
      using Stats = RowStats<Accumulator<T>>;
      std::fill_n(static_cast<Stats*>(stats.data_ptr()), inputs.rows(), Stats());
    });
  }

  void forward(const SweepInputs& inputs, const at::Tensor& stats) const override {
    launch_cpu(CpuForward{describe(inputs), stats.data_ptr()});
  }

  BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                  int64_t count) const override {
    BestLogits best{allocate({inputs.rows(), count}, stats.options()),
                    allocate({inputs.rows(), count}, inputs.columns.options())};
    // Every thread lists up to twice as many candidates as are wanted, for each row of a call.
    const int64_t row_bytes = at::get_num_threads() * (2 * count + 3 * kBlockStep) * 16;
    const auto room = static_cast<int64_t>(std::min(
        inputs.options.workspace_bytes, std::max(kTopkPassBytes, kTopkPassRows * row_bytes)));
    const int64_t step = std::max(room / row_bytes, kBlockStep);
    const CpuSweepArgs all = describe(inputs);
    // The kernels skip ignored rows.
    if (std::count(all.columns, all.columns + all.row_count, kIgnored) > 0) {
      best.logits.zero_();
      best.columns.zero_();
    }
    for (int64_t first = 0; first < all.row_count; first += step) {
      const auto from_first = [&](const at::Tensor& tensor) {
        return data_or_null(tensor) != nullptr ? matrix_of(tensor).only(first).data : nullptr;
      };
      CpuSweepArgs part = all;
      part.input.data = all.input.only(first).data;
      part.columns += first;
      part.margins = from_first(inputs.margins);
      part.listed += first * all.list_size;
      part.listed_values = from_first(inputs.listed_values);
      part.row_count = std::min(step, all.row_count - first);
      launch_cpu(CpuForward{part, from_first(stats), count, from_first(best.logits),
                            best.columns.data_ptr<int64_t>() + first * count});
    }
    return best;
  }

  at::Tensor count_above(const SweepInputs& inputs, const at::Tensor& stats,
                         const at::Tensor& thresholds) const override {
    at::Tensor counts = allocate({inputs.rows()}, inputs.columns.options()).zero_();
    CpuForward sweep{describe(inputs), stats.data_ptr()};
    sweep.thresholds = thresholds.const_data_ptr();
    sweep.counts = counts.data_ptr<int64_t>();
    launch_cpu(sweep);
    return counts;
  }

  void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                const LayerGrads& grads) const override {
    launch_cpu(CpuBackward{describe(inputs), row_grads.const_data_ptr(), grads.input_factor,
                           matrix_of(grads.input), matrix_of(grads.weight),
                           data_or_null(grads.bias), data_or_null(grads.margins),
                           grads.accumulates});
  }
};

}  // namespace

const Sweep& cpu_sweep() {
  static const CpuSweep sweep;
  return sweep;
}

}  // namespace torch_ext::fc_softmax
