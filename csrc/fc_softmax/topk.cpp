// The best classes of each row: one sweep finds a shard's best, and the ranks' lists are merged.
#include "fc_softmax/topk.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/internal_op.h"

namespace torch_ext::fc_softmax {
namespace {

std::tuple<at::Tensor, at::Tensor> topk_meta(const at::Tensor& input, const at::Tensor& /*weight*/,
                                             const MaybeTensor& /*bias*/,
                                             const at::Tensor& /*shard_record*/,
                                             std::string_view /*group_name*/,
                                             c10::SymInt /*rank_rows*/, c10::ArrayRef<double> reals,
                                             c10::IntArrayRef integers) {
  const Options options = Options::unpack(reals, integers);
  const auto result = [&](ScalarType dtype) {
    return allocate({input.sym_size(0), options.best_count}, input.options().dtype(dtype));
  };
  return {result(options.accumulator_dtype()), result(at::kLong)};
}

// The best over all shards, for the given rows. Its columns are class ids.
BestLogits merge_ranks(const Group& group, const Options& options, const BestLogits& own,
                       int64_t first_row, int64_t rows) {
  const auto range = [&](int64_t rank) {
    return classes_of(rank, group.size(), options.total_classes);
  };
  const auto count = [&](int64_t rank) { return std::min(options.best_count, range(rank).size()); };
  const auto candidates = [&](const at::Tensor& values) {
    std::vector<at::Tensor> lists =
        group.all_gather(at::constant_pad_nd(values, {0, count(0) - values.size(1)}))
            .view({group.size(), values.size(0), count(0)})
            .narrow(1, first_row, rows)
            .unbind();
    for (int64_t rank = 0; rank < group.size(); ++rank) {
      lists[rank] = lists[rank].narrow(1, 0, count(rank));
    }
    return at::cat(lists, 1);
  };
  const auto [logits, places] = candidates(own.logits).topk(options.best_count);
  return {logits, candidates(own.columns.add(range(group.rank()).begin)).gather(1, places)};
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> topk(const at::Tensor& input, const at::Tensor& weight,
                                        const MaybeTensor& bias, const at::Tensor& shard_record,
                                        std::string_view group_name, c10::SymInt rank_rows,
                                        c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const Declaration declaration{"topk", options, weight, shard_record, rank_rows.expect_int()};
  // The targets only tell the rows from the ranks' padding.
  const auto ids = input.options().dtype(at::kLong);
  const at::Tensor targets =
      group.size() > 1 ? input.new_zeros({input.size(0)}, ids) : at::Tensor();
  const Shard shard(Phase::Forward, group, options,
                    share_rows(group, declaration, {input, targets}), weight, bias, {}, {}, {});

  const int64_t rows = shard.inputs.rows();
  const int64_t count = std::min(options.best_count, shard.inputs.classes());
  BestLogits best = shard.has_work() ? shard.sweep.best(shard.inputs, shard.stats, count)
                                     : BestLogits{allocate({rows, count}, shard.stats.options()),
                                                  allocate({rows, count}, ids)};
  const int64_t first_row = gathers_rows(group, options) ? group.rank() * declaration.rows : 0;
  const RankStats stats(group, shard);
  if (group.size() > 1) best = merge_ranks(group, options, best, first_row, input.size(0));
  const int64_t spans = input.size(0) * ceil_div(options.best_count, ToLogProbs::kSpan);
  launch(input.device(), ToLogProbs{shard.inputs.items(spans), stats.view, first_row,
                                    options.best_count, best.logits.data_ptr()});
  return {std::move(best.logits), std::move(best.columns)};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(library, "fc_topk",
                     "(Tensor input, Tensor weight, Tensor? bias, Tensor shard, str group, "
                     "SymInt rank_rows, float[] reals, int[] integers) -> (Tensor, Tensor)",
                     TORCH_FN(topk), TORCH_FN(topk_meta));
}

}  // namespace torch_ext::fc_softmax
