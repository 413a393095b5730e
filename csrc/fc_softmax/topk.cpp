// The best classes of each row: one sweep finds a shard's best, and the ranks' lists are merged.
#include "fc_softmax/topk.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "core/allocate.h"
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

}  // namespace

std::tuple<at::Tensor, at::Tensor> topk(const at::Tensor& input, const at::Tensor& weight,
                                        const MaybeTensor& bias, const at::Tensor& shard_record,
                                        std::string_view group_name, c10::SymInt rank_rows,
                                        c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const Declaration declaration{"topk", options, weight, shard_record, rank_rows.expect_int()};
  const auto ids = input.options().dtype(at::kLong);
  const Batch batch = share_rows(group, declaration, {input, at::zeros({input.size(0)}, ids)});
  const Shard shard(Phase::Forward, group, options, batch, weight, bias, {}, {},
                    allocate({0}, ids));

  const int64_t rows = shard.inputs.rows();
  const auto range = [&](int64_t rank) {
    return classes_of(rank, group.size(), options.total_classes);
  };
  const auto count = [&](int64_t rank) { return std::min(options.best_count, range(rank).size()); };
  const int64_t own_count = count(group.rank());
  const BestLogits best = shard.has_work()
                              ? shard.sweep.best(shard.inputs, shard.stats, own_count)
                              : BestLogits{allocate({rows, own_count}, shard.accumulator),
                                           allocate({rows, own_count}, ids)};

  // [ranks, this rank's rows, width]
  const int64_t first_row = gathers_rows(group, options) ? group.rank() * declaration.rows : 0;
  const auto from_all_ranks = [&](const at::Tensor& values, int64_t width) {
    return group.all_gather(at::constant_pad_nd(values, {0, width - values.size(1)}))
        .view({group.size(), rows, width})
        .narrow(1, first_row, input.size(0));
  };
  const auto candidates = [&](const at::Tensor& values) {
    std::vector<at::Tensor> lists = from_all_ranks(values, count(0)).unbind();
    for (int64_t rank = 0; rank < group.size(); ++rank) {
      lists[rank] = lists[rank].narrow(1, 0, count(rank));
    }
    return at::cat(lists, 1);
  };
  const at::Tensor stats = from_all_ranks(shard.stats.narrow(0, 0, rows), kRowStatsFields);
  const at::Tensor maxima = stats.select(2, offsetof(RowStats<float>, max) / sizeof(float));
  const at::Tensor sums = stats.select(2, offsetof(RowStats<float>, exp_sum) / sizeof(float));
  const at::Tensor max = maxima.amax(0);
  const at::Tensor log_total = maxima.sub(max).exp_().mul_(sums).sum(0).log_();

  auto [logits, places] = candidates(best.logits).topk(options.best_count);
  return {logits.sub_(max.unsqueeze(1)).sub_(log_total.unsqueeze(1)),
          candidates(best.columns.add(range(group.rank()).begin)).gather(1, places)};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(library, "fc_topk",
                     "(Tensor input, Tensor weight, Tensor? bias, Tensor shard, str group, "
                     "SymInt rank_rows, float[] reals, int[] integers) -> (Tensor, Tensor)",
                     TORCH_FN(topk), TORCH_FN(topk_meta));
}

}  // namespace torch_ext::fc_softmax
