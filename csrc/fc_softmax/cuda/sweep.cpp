// The sweep for any GPU: cuBLAS on slabs, and one pass over each tile per direction. Forward keeps
// the dot products of as many classes as the workspace holds.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "core/launch.h"
#include "fc_softmax/cuda/sm90/sweep.h"
#include "fc_softmax/cuda/targets.h"

namespace torch_ext::fc_softmax {
namespace {

// Calls body(slab, kept tile); the tile is undefined for the slabs that are not kept.
template <class Body>
void for_each_slab(Slabs& slabs, const Body& body) {
  const at::Tensor kept = slabs.take_tile();
  const int64_t count = kept.size(1);
  for (const Slab slab : slabs.cut({0, count}, kept.element_size())) {
    body(slab, kept.narrow(1, slab.first, slab.count));
  }
  for (const Slab slab : slabs.cut({count, slabs.all().count - count}, kept.element_size())) {
    body(slab, at::Tensor());
  }
}

// The best of a row lie in the groups with the best maxima, so only those need sorting out.
BestLogits best_of_tile(const at::Tensor& logits, int64_t count) {
  constexpr int64_t kGroup = 128;
  const int64_t rows = logits.size(0);
  const int64_t groups = logits.size(1) / kGroup;
  if (groups < 8 * count) {
    const auto [best, columns] = logits.topk(std::min(count, logits.size(1)), 1, true, false);
    return {best, columns};
  }
  const at::Tensor maxima = logits.narrow(1, 0, groups * kGroup).unflatten(1, {-1, kGroup}).amax(2);
  const at::Tensor chosen = std::get<1>(maxima.topk(count, 1, true, false)).unsqueeze(2);
  const at::Tensor columns =
      at::cat({at::arange(kGroup, chosen.options()).add(chosen, kGroup).flatten(1),
               at::arange(groups * kGroup, logits.size(1), chosen.options()).expand({rows, -1})},
              1);
  const auto [best, places] = logits.gather(1, columns).topk(count, 1, true, false);
  return {best, columns.gather(1, places)};
}

class SlabSweeper final : public Sweep {
 public:
  c10::SymInt kept_bytes(const c10::SymInt& rows, const c10::SymInt& classes,
                         const at::Tensor& weight, const Options& options) const override {
    if (!options.any_grad()) return 0;
    const KeptSizes sizes(rows, classes, weight, options);
    return sizes.norms + sizes.copy +
           (hopper::takes(weight, options) ? hopper::payload(rows, weight, options, sizes)
                                           : sizes.tile);
  }

  void prepare(SweepInputs& inputs, const TargetColumns& targets,
               const at::Tensor& stats) const override {
    prepare_operand(inputs, targets, stats);
  }

  void forward(const SweepInputs& inputs, const at::Tensor& stats) const override {
    Slabs slabs(inputs);
    if (hopper::takes(inputs.weight, inputs.options)) return hopper::forward(slabs, stats);
    for_each_slab(slabs, [&](Slab slab, const at::Tensor& kept) {
      const at::Tensor tile =
          kept.defined() ? kept : slabs.scratch_tile(slab, inputs.options.product_dtype);
      multiply_into(tile, inputs.operand, slabs.vectors(slab).t());
      launch_cuda(tile.device(), TileStats{slabs.logits(slab, tile), stats.data_ptr()});
    });
  }

  BestLogits best(const SweepInputs& inputs, const at::Tensor& stats,
                  int64_t count) const override {
    Slabs slabs(inputs);
    BestLogits best{stats.new_empty({inputs.rows(), 0}),
                    inputs.columns.new_empty({inputs.rows(), 0})};
    for (const Slab slab : slabs.cut(slabs.all(), stats.element_size())) {
      const at::Tensor tile = slabs.scratch_tile(slab, stats.scalar_type());
      multiply_into(tile, inputs.operand, slabs.vectors(slab).t());
      launch_cuda(tile.device(), TileStats{slabs.logits(slab, tile), stats.data_ptr(), true});
      const BestLogits found = best_of_tile(tile, count);
      const BestLogits merged = best_of_tile(at::cat({best.logits, found.logits}, 1), count);
      best = {merged.logits,
              at::cat({best.columns, found.columns.add(slab.first)}, 1).gather(1, merged.columns)};
    }
    const auto [logits, places] = best.logits.sort(1, /*descending=*/true);
    return {logits, best.columns.gather(1, places)};
  }

  void backward(const SweepInputs& inputs, const at::Tensor& row_grads,
                const LayerGrads& layer_grads) const override {
    const SweepGrads grads = allocate_sweep_grads(inputs, layer_grads);
    sweep_slabs(inputs, row_grads, grads);
    add_targets(inputs, row_grads, grads, layer_grads);
  }

 private:
  static void sweep_slabs(const SweepInputs& inputs, const at::Tensor& row_grads,
                          const SweepGrads& grads) {
    Slabs slabs(inputs);
    const at::Tensor gained = slabs.apply_gain(row_grads);
    if (hopper::takes(inputs.weight, inputs.options)) {
      hopper::backward(slabs, gained, grads);
    } else {
      for_each_slab(slabs, [&](Slab slab, const at::Tensor& kept) {
        // Never in a kept tile, which a second backward may need.
        const at::Tensor tile = slabs.scratch_tile(slab, inputs.options.product_dtype);
        const at::Tensor vectors = slabs.vectors(slab);
        if (!kept.defined()) multiply_into(tile, inputs.operand, vectors.t());
        launch_cuda(tile.device(), TileGrad{slabs.logits(slab, kept.defined() ? kept : tile),
                                            gained.const_data_ptr(), matrix_of(tile)});
        slabs.add_grads(slab, tile, vectors, inputs.operand, grads);
      });
    }
    slabs.remove_gain(grads);
  }
};

}  // namespace

const Sweep& slab_sweep() {
  static const SlabSweeper sweep;
  return sweep;
}

}  // namespace torch_ext::fc_softmax
