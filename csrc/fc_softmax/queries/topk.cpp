// The best classes of each row: one sweep finds a shard's best, and the ranks' lists are merged.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/queries/kernels.h"
#include "fc_softmax/queries/lists.h"

namespace torch_ext::fc_softmax {
namespace {

std::tuple<at::Tensor, at::Tensor> topk_meta(
    const at::Tensor& input, const at::Tensor& /*weight*/, const MaybeTensor& /*bias*/,
    const at::Tensor& /*shard_record*/, std::string_view /*group_name*/, c10::SymInt /*rank_rows*/,
    c10::ArrayRef<double> reals, c10::IntArrayRef integers, const MaybeTensor& /*margins*/,
    const MaybeTensor& /*exclude*/) {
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

std::tuple<at::Tensor, at::Tensor> topk(const at::Tensor& input, const at::Tensor& weight,
                                        const MaybeTensor& bias, const at::Tensor& shard_record,
                                        std::string_view group_name, c10::SymInt rank_rows,
                                        c10::ArrayRef<double> reals, c10::IntArrayRef integers,
                                        const MaybeTensor& margins, const MaybeTensor& exclude) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const Batch batch = share_listed_rows("topk", group, options, weight, shard_record, rank_rows,
                                        {.input = input,
                                         .margins = margins_by_row(margins),
                                         .lists = exclude.value_or(at::Tensor())});
  Pass pass = Shard(group, options, {weight, bias}).start(Phase::Forward, batch);
  leave_out_lists(group, batch, pass);

  const SweepInputs& inputs = pass.inputs;
  const int64_t rows = inputs.rows();
  const int64_t count = std::min(options.best_count, inputs.classes());
  BestLogits best = pass.has_work() ? pass.sweep.best(inputs, pass.stats, count)
                                    : BestLogits{allocate({rows, count}, pass.stats.options()),
                                                 allocate({rows, count}, inputs.columns.options())};
  if (exclude) {
    launch(input.device(), MergeListed{options.items(rows), inputs.listed.const_data_ptr<int64_t>(),
                                       inputs.listed_values.const_data_ptr(), inputs.listed.size(1),
                                       pass.stats.data_ptr()});
  }
  const int64_t first_row =
      gathers_rows(group, options) ? group.rank() * rank_rows.expect_int() : 0;
  const RankStats stats(group, pass.stats);
  if (group.size() > 1) best = merge_ranks(group, options, best, first_row, input.size(0));
  // Where too few classes are left, excluded ones have filled the list.
  if (exclude) best.columns.masked_fill_(best.logits.isneginf(), -1);
  const int64_t spans = input.size(0) * ceil_div(options.best_count, ToLogProbs::kSpan);
  launch(input.device(), ToLogProbs{options.items(spans), stats.view, first_row, options.best_count,
                                    best.logits.data_ptr()});
  return {std::move(best.logits), std::move(best.columns)};
}

std::tuple<at::Tensor, at::Tensor> sharded_topk(
    const at::Tensor& input, const at::Tensor& weight, int64_t k, const MaybeTensor& bias,
    std::optional<double> softcap, std::optional<double> cosine_scale,
    std::optional<double> workspace_mib, const at::Tensor& shard, int64_t num_classes,
    std::string_view group, bool replicated_input, bool verify_replicas,
    std::optional<int64_t> max_rows, double temperature, const MaybeTensor& cosine_scale_tensor,
    const MaybeTensor& exclude) {
  const Call call = accept("topk", input, weight, bias,
                           {.softcap = softcap,
                            .cosine_scale = cosine_scale,
                            .workspace_mib = workspace_mib,
                            .temperature = temperature,
                            .cosine_scale_tensor = cosine_scale_tensor},
                           {shard, num_classes, group, replicated_input, verify_replicas, max_rows},
                           false, [&](Call& call) {
                             TORCH_CHECK(k >= 1 && k <= num_classes, "topk: expected k in [1, ",
                                         num_classes, "], but got ", k);
                             call.options.best_count = k;
                             list_excluded("topk", input, exclude, call);
                           });
  static const InternalOp<decltype(topk)> op("fc_topk");
  const auto [log_probs, classes] =
      op.on(group).call(call.input, weight, bias, shard, group, call.rank_rows,
                        call.options.reals(), call.options.integers(), call.margins, call.lists);
  return {unflatten_rows(log_probs, input), unflatten_rows(classes, input)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(library, "fc_topk",
                     "(Tensor input, Tensor weight, Tensor? bias, Tensor shard, str group, "
                     "SymInt rank_rows, float[] reals, int[] integers, Tensor? margins=None, "
                     "Tensor? exclude=None) -> (Tensor, Tensor)",
                     TORCH_FN(topk), TORCH_FN(topk_meta));
  detach_results(library, "fc_topk");
  define_sharded_op(
      library,
      "sharded_fc_topk(Tensor input, Tensor weight, int k, Tensor? bias, float? softcap, "
      "float? cosine_scale, float? workspace_mib, Tensor shard, int num_classes, str group, "
      "bool replicated_input, bool verify_replicas, int? max_rows, float temperature=1., "
      "Tensor? cosine_scale_tensor=None, Tensor? exclude=None) "
      "-> (Tensor log_probs, Tensor classes)",
      TORCH_FN(sharded_topk));
}

}  // namespace torch_ext::fc_softmax
