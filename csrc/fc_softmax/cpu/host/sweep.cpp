// The CPU's sweep: hands tensors to the tile kernels.
#include <ATen/Parallel.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/cpu/host/onednn.h"
#include "fc_softmax/cpu/kernels.h"
#include "fc_softmax/sweep.h"

namespace torch_ext::fc_softmax {
namespace {

bool allows_bfloat16_products(const Options& options, const c10::SymInt& features) {
  return options.product_dtype == ScalarType::BFloat16 && features >= 16 && has_bfloat16_products();
}

// With the kept exponentials, this stays below eager PyTorch's peak, which is three times the
// logits, or the logits and the gradients.
int64_t thread_scratch_bytes(const SweepInputs& inputs) {
  constexpr int64_t kLeast = 16 << 20;
  constexpr int64_t kPerThread = 2 << 20;
  const Options& options = inputs.options;
  const int64_t logits = inputs.rows() * inputs.classes();
  const int64_t gradients =
      ((options.input_grad ? inputs.rows() : 0) + (options.weight_grad ? inputs.classes() : 0)) *
      inputs.features();
  const auto entry_bytes = static_cast<int64_t>(c10::elementSize(options.product_dtype));
  return std::clamp((logits + gradients / 4) * entry_bytes, kLeast,
                    2 * kLeast + at::get_num_threads() * kPerThread);
}

TileSweep describe(const SweepInputs& inputs) {
  const Options& options = inputs.options;
  const bool narrow =
      inputs.rows() > kThinRows && allows_bfloat16_products(options, inputs.features());
  return {.input = matrix_of(inputs.input),
          .columns = inputs.columns.const_data_ptr<int64_t>(),
          .rows = inputs.rows(),
          .weight = matrix_of(inputs.weight, inputs.sample),
          .bias = data_or_null(inputs.bias),
          .class_weight = data_or_null(inputs.class_weight),
          .classes = inputs.classes(),
          .features = inputs.features(),
          .formula = options.formula,
          .product_dtype = narrow ? ScalarType::BFloat16 : options.accumulator_dtype(),
          .kept = data_or_null(inputs.kept),
          .kept_bytes = inputs.kept.defined() ? inputs.kept.numel() : 0,
          .thread_scratch_bytes = thread_scratch_bytes(inputs)};
}

class TileSweeper final : public Sweep {
 public:
  c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                         const at::Tensor& weight, const Options& options) const override {
    const Formula& formula = options.formula;
    // Smoothing would need the softcap's slope apart from the exponentials.
    if (!options.any_grad() || (formula.softcap != 0 && formula.label_smoothing != 0)) return 0;
    const c10::SymInt features = weight.sym_size(1);
    const bool narrow = allows_bfloat16_products(options, features);
    const auto wide_bytes = static_cast<int64_t>(c10::elementSize(options.accumulator_dtype()));
    const c10::SymInt column_bytes =
        narrow ? (rows + rows.min(kThinRows)) * (wide_bytes / 2) : rows * wide_bytes;
    // Room for the tiles' padding, and for the maxima of tiles however small.
    const c10::SymInt spare = classes.min(kTileClasses) + classes / kTileStep + 2 * kTileStep;
    const c10::SymInt all = column_bytes * (classes + spare) + kKeptHeaderBytes;
    auto limit = c10::SymInt(static_cast<int64_t>(options.workspace_bytes));
    // With few features, a second product is quicker than a trip through fresh memory.
    if (features < 48) limit = limit.min((classes * features).max(1 << 20));
    return all.min(limit);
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
    launch_cpu(TileForward{describe(inputs), stats.data_ptr()});
  }

  BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                  int64_t count) const override {
    BestLogits best{allocate({inputs.rows(), count}, stats.options()),
                    allocate({inputs.rows(), count}, inputs.columns.options())};
    // Every thread lists up to twice as many candidates as are wanted, for each row of a call.
    constexpr double kEnoughBytes = 64 << 20;
    const int64_t row_bytes = at::get_num_threads() * (2 * count + 3 * kTileStep) * 16;
    const auto room = static_cast<int64_t>(
        std::min(inputs.options.workspace_bytes, std::max(kEnoughBytes, 256.0 * row_bytes)));
    const int64_t step = std::max(room / row_bytes, kTileStep);
    const TileSweep all = describe(inputs);
    if (std::count(all.columns, all.columns + all.rows, kIgnored) > 0) {  // the kernels skip those
      best.logits.zero_();
      best.columns.zero_();
    }
    for (int64_t first = 0; first < all.rows; first += step) {
      TileSweep part = all;
      part.input.data = all.input.only(first).data;
      part.columns += first;
      part.rows = std::min(step, all.rows - first);
      const auto from_first = [&](const at::Tensor& tensor) {
        return matrix_of(tensor).only(first).data;
      };
      launch_cpu(TileForward{part, from_first(stats), count, from_first(best.logits),
                             best.columns.data_ptr<int64_t>() + first * count});
    }
    return best;
  }

  void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                const LayerGrads& grads) const override {
    launch_cpu(TileBackward{describe(inputs), row_grads.const_data_ptr(), grads.input_factor,
                            matrix_of(grads.input), matrix_of(grads.weight, inputs.sample),
                            data_or_null(grads.bias)});
  }
};

}  // namespace

const Sweep& tile_sweep() {
  static const TileSweeper sweep;
  return sweep;
}

}  // namespace torch_ext::fc_softmax
