// How many classes beat each row's target: the targets' logits first, and then a sweep that counts.
#include "core/allocate.h"
#include "fc_softmax/checks.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/queries/lists.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr const char* kRankOp = "target_rank";

// Zero for the targets that other ranks have.
at::Tensor own_target_logits(const Shard& shard, const Batch& batch) {
  constexpr int64_t kTarget = offsetof(RowStats<float>, target) / sizeof(float);
  const int64_t rows = batch.input.size(0);
  at::Tensor logits = allocate({rows}, shard.accumulator()).zero_();
  if (shard.columns() == 0) return logits;
  shard.for_each_target_sweep(batch, Phase::Forward, [&](int64_t first, Pass& pass) {
    pass.inputs.compares_targets = true;
    pass.forward();
    logits.narrow(0, first, pass.inputs.rows()).copy_(pass.stats.select(1, kTarget));
  });
  return logits;
}

at::Tensor target_rank(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                       const at::Tensor& target, const MaybeTensor& exclude,
                       const at::Tensor& shard_record, std::string_view group_name,
                       c10::SymInt rank_rows, c10::ArrayRef<double> reals,
                       c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const Batch batch = share_listed_rows(
      kRankOp, group, options, weight, shard_record, rank_rows,
      {.input = input, .targets = target.contiguous(), .lists = exclude.value_or(at::Tensor())});
  const Shard shard(group, options, {weight, bias});
  const auto over_ranks = [&](const at::Tensor& own) {
    return group.size() > 1 ? group.all_reduce(own, Reduction::Sum) : own;
  };
  const at::Tensor thresholds = over_ranks(own_target_logits(shard, batch));
  Pass pass = shard.start(Phase::Forward, batch);
  pass.inputs.compares_targets = true;
  leave_out_lists(group, batch, pass);
  const at::Tensor ranks =
      over_ranks(pass.has_work() ? pass.sweep.count_above(pass.inputs, pass.stats, thresholds)
                                 : target.new_zeros(thresholds.sizes()));
  // Neither must pass for a hit.
  ranks.masked_fill_(thresholds.isnan().logical_or_(batch.targets.eq(options.ignore_index)),
                     options.total_classes);
  return own_rows(group, options, ranks, input.size(0));
}

at::Tensor target_rank_meta(const at::Tensor& /*input*/, const at::Tensor& /*weight*/,
                            const MaybeTensor& /*bias*/, const at::Tensor& target,
                            const MaybeTensor& /*exclude*/, const at::Tensor& /*shard_record*/,
                            std::string_view /*group_name*/, c10::SymInt /*rank_rows*/,
                            c10::ArrayRef<double> /*reals*/, c10::IntArrayRef /*integers*/) {
  return allocate(target.sym_sizes(), target.options());
}

at::Tensor sharded_target_rank(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& target, const MaybeTensor& bias,
                               int64_t ignore_index, std::optional<double> softcap,
                               std::optional<double> cosine_scale,
                               std::optional<double> workspace_mib, const at::Tensor& shard,
                               int64_t num_classes, std::string_view group, bool replicated_input,
                               bool verify_replicas, std::optional<int64_t> max_rows,
                               const MaybeTensor& exclude) {
  const Call call = accept(kRankOp, input, weight, bias,
                           {.ignore_index = ignore_index,
                            .softcap = softcap,
                            .cosine_scale = cosine_scale,
                            .workspace_mib = workspace_mib},
                           {shard, num_classes, group, replicated_input, verify_replicas, max_rows},
                           false, [&](Call& call) {
                             check_ids(kRankOp, "target", input, target, /*is_list=*/false);
                             list_excluded(kRankOp, input, exclude, call);
                           });
  static const InternalOp<decltype(target_rank)> op("fc_target_rank");
  return unflatten_rows(
      op.on(group).call(call.input, weight, bias, dense_as(flatten_rows(target, 0), at::kLong),
                        call.lists, shard, group, call.rank_rows, call.options.reals(),
                        call.options.integers()),
      input);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(library, "fc_target_rank",
                     "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? exclude, "
                     "Tensor shard, str group, SymInt rank_rows, float[] reals, int[] integers) "
                     "-> Tensor",
                     TORCH_FN(target_rank), TORCH_FN(target_rank_meta));
  detach_results(library, "fc_target_rank");
  define_sharded_op(
      library,
      "sharded_fc_target_rank(Tensor input, Tensor weight, Tensor target, Tensor? bias, "
      "int ignore_index, float? softcap, float? cosine_scale, float? workspace_mib, Tensor shard, "
      "int num_classes, str group, bool replicated_input, bool verify_replicas, int? max_rows, "
      "Tensor? exclude=None) -> Tensor",
      TORCH_FN(sharded_target_rank));
}

}  // namespace torch_ext::fc_softmax
