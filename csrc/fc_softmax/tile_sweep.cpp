// The CPU's sweep: hands tensors to the tile kernels.
#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/products.h"
#include "fc_softmax/sweep.h"
#include "fc_softmax/tile_kernels.h"

namespace torch_ext::fc_softmax {
namespace {

bool uses_bfloat16_products(const Options& options) {
  return options.product_dtype == ScalarType::BFloat16 && has_bfloat16_products();
}

TileSweep describe(const SweepInputs& inputs) {
  return {.operand = matrix_of(inputs.operand),
          .columns = inputs.columns.const_data_ptr<int64_t>(),
          .rows = inputs.rows(),
          .weight = matrix_of(inputs.weight, inputs.sample),
          .bias = data_or_null(inputs.bias),
          .class_weight = data_or_null(inputs.class_weight),
          .classes = inputs.classes(),
          .features = inputs.features(),
          .formula = inputs.options.formula,
          .bfloat16_products = uses_bfloat16_products(inputs.options),
          .kept = data_or_null(inputs.kept),
          .kept_size = inputs.kept.numel() / inputs.operand.element_size()};
}

class TileSweeper final : public Sweep {
 public:
  ScalarType operand_dtype(const Options& options) const override {
    return options.accumulator_dtype();
  }

  c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                         const at::Tensor& weight, const Options& options) const override {
    // With few features, a second product is quicker than a trip through fresh memory.
    const int64_t worth_keeping = uses_bfloat16_products(options) ? 96 : 48;
    if (!options.any_grad() || weight.sym_size(1) < worth_keeping) return 0;
    const auto block_bytes =
        kKeptBlockSize * static_cast<int64_t>(c10::elementSize(options.accumulator_dtype()));
    // A block for a few rows is mostly padding, so fewer of those are kept.
    const c10::SymInt lanes = ((rows + kBlockRows - 1) / kBlockRows * kBlockRows).min(rows * 2);
    const c10::SymInt tiles = (classes + kTileClasses - 1) / kTileClasses;
    return (lanes * tiles * (block_bytes / kBlockRows))
        .min(static_cast<int64_t>(options.workspace_bytes));
  }

  void forward(const SweepInputs& inputs, const at::Tensor& stats) const override {
    launch_cpu(TileForward{describe(inputs), stats.data_ptr()});
  }

  BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                  int64_t count) const override {
    BestLogits best{allocate({inputs.rows(), count}, stats.options()),
                    allocate({inputs.rows(), count}, inputs.columns.options())};
    launch_cpu(TileForward{describe(inputs), stats.data_ptr(), count, best.logits.data_ptr(),
                           best.columns.data_ptr<int64_t>()});
    return best;
  }

  void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                const SweepGrads& grads) const override {
    launch_cpu(TileBackward{describe(inputs), row_grads.const_data_ptr(), matrix_of(grads.operand),
                            matrix_of(grads.weight, inputs.sample), data_or_null(grads.bias)});
  }
};

}  // namespace

const Sweep& tile_sweep() {
  static const TileSweeper sweep;
  return sweep;
}

}  // namespace torch_ext::fc_softmax
