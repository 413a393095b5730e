#include "fc_softmax/queries/log_probs.h"

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/queries/kernels.h"
#include "fc_softmax/queries/lists.h"

namespace torch_ext::fc_softmax {
namespace {

ListedLogits listed_logits(const at::Tensor& logits, const at::Tensor& firsts) {
  return {logits.const_data_ptr(), firsts.const_data_ptr<int64_t>(), firsts.size(1)};
}

std::vector<at::Tensor> log_probs_forward_meta(
    const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& /*bias*/,
    const MaybeTensor& /*margins*/, const at::Tensor& ids, const MaybeTensor& /*shard_record*/,
    std::string_view group_name, c10::SymInt rank_rows, c10::SymInt kept_bytes,
    c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const auto wide = weight.options().dtype(options.accumulator_dtype());
  const bool gathers = gathers_rows(group, options);
  const c10::SymInt rows = gathers ? rank_rows * group.size() : input.sym_size(0);
  return {allocate(ids.sym_sizes(), wide),
          allocate({input.sym_size(0)}, wide),
          allocate({options.formula.entropy ? input.sym_size(0) : 0}, wide),
          gathers ? allocate({rows, weight.sym_size(1)}, weight.options()) : or_empty({}, input),
          gathers ? allocate({rows}, ids.options()) : or_empty({}, input),
          options.has_margins ? allocate({rows, kMarginsFields}, wide) : or_empty({}, input),
          allocate({rows, ids.sym_size(1)}, ids.options()),
          allocate({rows, ids.sym_size(1)}, ids.options()),
          allocate({rows, ids.sym_size(1)}, wide),
          allocate({rows, kRowSoftmaxFields}, wide),
          allocate({std::move(kept_bytes)}, wide.dtype(at::kByte))};
}

std::vector<at::Tensor> log_probs_backward_meta(const at::Tensor& /*incoming*/,
                                                const at::Tensor& input, const at::Tensor& weight,
                                                const MaybeTensor& bias, at::TensorList /*saved*/,
                                                std::string_view /*group_name*/,
                                                c10::ArrayRef<double> reals,
                                                c10::IntArrayRef integers) {
  return allocate_like_grads(input, {weight, bias}, Options::unpack(reals, integers));
}

}  // namespace

std::vector<at::Tensor> log_probs_forward(const at::Tensor& input, const at::Tensor& weight,
                                          const MaybeTensor& bias, const MaybeTensor& margins,
                                          const at::Tensor& ids, const MaybeTensor& shard_record,
                                          std::string_view group_name, c10::SymInt rank_rows,
                                          c10::SymInt kept_bytes, c10::ArrayRef<double> reals,
                                          c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const Batch batch =
      share_listed_rows(kLogProbsOp, group, options, weight, shard_record, rank_rows,
                        {.input = input, .margins = margins_by_row(margins), .lists = ids});
  const Shard shard(group, options, {weight, bias});
  const at::Tensor kept = allocate_kept(std::move(kept_bytes), weight, options);
  Pass pass = shard.start(Phase::Forward, batch, kept);
  const at::Tensor firsts = leave_out_lists(group, batch, pass);
  pass.forward();

  const RankStats stats(group, pass.stats);
  at::Tensor logits = pass.inputs.listed_values;
  if (group.size() > 1) logits = group.all_reduce(logits, Reduction::Sum);
  const int64_t rows = pass.inputs.rows();
  const at::TensorOptions wide = shard.accumulator();
  const at::Tensor softmaxes = allocate({rows, kRowSoftmaxFields}, wide);
  const at::Tensor log_probs = allocate(logits.sym_sizes(), wide);
  const at::Tensor logsumexp = allocate({rows}, wide);
  const at::Tensor entropy = options.formula.entropy ? allocate({rows}, wide) : at::Tensor();
  launch(wide.device(),
         CombineListed{options.items(rows), stats.view, listed_logits(logits, firsts),
                       softmaxes.data_ptr(), log_probs.data_ptr(), logsumexp.data_ptr(),
                       data_or_null(entropy)});

  const bool gathers = gathers_rows(group, options);
  const auto own = [&](const auto& all) { return own_rows(group, options, all, input.size(0)); };
  return {own(log_probs),
          own(logsumexp),
          entropy.defined() ? own(entropy) : allocate({0}, wide),
          gathers ? batch.input : or_empty({}, input),
          gathers ? batch.targets : or_empty({}, input),
          or_empty(batch.margins, input),
          pass.inputs.listed,
          firsts,
          logits,
          softmaxes,
          kept};
}

std::vector<at::Tensor> log_probs_backward(const at::Tensor& incoming, const at::Tensor& input,
                                           const at::Tensor& weight, const MaybeTensor& bias,
                                           at::TensorList saved, std::string_view group_name,
                                           c10::ArrayRef<double> reals, c10::IntArrayRef integers) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Options options = Options::unpack(reals, integers);
  const Group group(group_name);
  const bool gathers = gathers_rows(group, options);
  const auto output = [&](LogProbsOutput place, bool is_used = true) {
    return is_used ? saved.at(place - kAllInput) : at::Tensor();
  };
  const Batch batch{.input = gathers ? output(kAllInput) : input,
                    .targets = output(kAllTargets, gathers),
                    .margins = output(kAllMargins, options.has_margins),
                    .has_targets = false};
  const Shard shard(group, options, {weight, bias});
  Pass pass = shard.start(Phase::Backward, batch, output(kKeptLogits));
  SweepInputs& inputs = pass.inputs;
  inputs.listed = output(kListed);
  inputs.listed_values = allocate(inputs.listed.sym_sizes(), shard.accumulator());
  const at::Tensor all = gather_incoming(group, options, incoming, inputs.rows());
  const at::Tensor row_grads = allocate({inputs.rows(), kRowGradFields}, shard.accumulator());
  launch(all.device(),
         ListedGrads{options.items(inputs.rows()),
                     listed_logits(output(kListedLogits), output(kFirsts)),
                     output(kSoftmaxes).const_data_ptr(), inputs.columns.const_data_ptr<int64_t>(),
                     all.const_data_ptr(), row_grads.data_ptr(), inputs.listed_values.data_ptr()});
  return sweep_back(group, shard, pass, row_grads, input);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_internal_op(library, "fc_log_probs_forward",
                     "(Tensor input, Tensor weight, Tensor? bias, Tensor? margins, Tensor ids, "
                     "Tensor? shard, str group, SymInt rank_rows, SymInt kept_bytes, "
                     "float[] reals, int[] integers) -> Tensor[]",
                     TORCH_FN(log_probs_forward), TORCH_FN(log_probs_forward_meta));
  define_internal_op(library, "fc_log_probs_backward",
                     "(Tensor incoming, Tensor input, Tensor weight, Tensor? bias, Tensor[] saved, "
                     "str group, float[] reals, int[] integers) -> Tensor[]",
                     TORCH_FN(log_probs_backward), TORCH_FN(log_probs_backward_meta));
}

}  // namespace torch_ext::fc_softmax
