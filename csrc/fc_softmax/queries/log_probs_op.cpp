// The public ops of the log-probabilities.
#include "fc_softmax/checks.h"
#include "fc_softmax/internal_op.h"
#include "fc_softmax/queries/log_probs.h"

namespace torch_ext {
namespace fc_softmax {
namespace {

using LogProbs = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

LogProbs log_probs(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& ids,
                   const MaybeTensor& bias, int64_t ignore_index, const FCSoftmaxOptions& given,
                   const Placement& placement, bool entropy, bool sparse) {
  const bool is_list = ids.dim() == input.dim();
  const Call call =
      accept(kLogProbsOp, input, weight, bias, given, placement, true, [&](Call& call) {
        check_ids(kLogProbsOp, "ids", input, ids, is_list);
        const at::Tensor lists = flatten_rows(is_list ? ids : ids.unsqueeze(-1), 1).to(at::kLong);
        call.lists = lists.masked_fill(lists.eq(ignore_index), kNoClass);
        call.options.formula.entropy = entropy;
        call.options.sparse = sparse;
      });
  const Options& options = call.options;
  static const InternalOp<decltype(log_probs_forward)> op("fc_log_probs_forward");
  const std::vector<at::Tensor> outputs =
      op.on(placement.group)
          .call(call.input, weight, bias, call.margins, call.lists.value(), placement.shard,
                placement.group, call.rank_rows,
                Sweep::on(weight.device())
                    .kept_bytes(call.swept_rows, weight.sym_size(0), weight, options),
                options.reals(), options.integers());
  // Another rank's lists may have been longer.
  const at::Tensor& padded = outputs[kLogProbs];
  const at::Tensor own =
      is_list ? padded.narrow_symint(1, 0, ids.sym_size(-1)) : padded.select(1, 0);
  return {unflatten_rows(own.contiguous(), input), unflatten_rows(outputs[kLogSumExp], input),
          entropy ? unflatten_rows(outputs[kEntropy], input) : outputs[kEntropy].detach()};
}

LogProbs whole_log_probs(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& ids,
                         const MaybeTensor& bias, int64_t ignore_index,
                         std::optional<double> softcap, double temperature, bool entropy,
                         std::optional<double> workspace_mib) {
  return log_probs(input, weight, ids, bias, ignore_index,
                   {.softcap = softcap, .workspace_mib = workspace_mib, .temperature = temperature},
                   {}, entropy, false);
}

LogProbs sharded_log_probs(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& ids,
                           const MaybeTensor& bias, int64_t ignore_index,
                           std::optional<double> softcap, double temperature, bool entropy,
                           std::optional<double> workspace_mib, std::optional<double> cosine_scale,
                           const MaybeTensor& cosine_scale_tensor, const at::Tensor& shard,
                           int64_t num_classes, std::string_view group, bool replicated_input,
                           bool verify_replicas, std::optional<int64_t> max_rows, bool sparse) {
  return log_probs(input, weight, ids, bias, ignore_index,
                   {.softcap = softcap,
                    .cosine_scale = cosine_scale,
                    .workspace_mib = workspace_mib,
                    .temperature = temperature,
                    .cosine_scale_tensor = cosine_scale_tensor},
                   {shard, num_classes, group, replicated_input, verify_replicas, max_rows},
                   entropy, sparse);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "fc_log_probs(Tensor input, Tensor weight, Tensor ids, Tensor? bias=None, "
      "int ignore_index=-100, float? softcap=None, float temperature=1., bool entropy=False, "
      "float? workspace_mib=None) -> (Tensor log_probs, Tensor logsumexp, Tensor entropy)",
      TORCH_FN(whole_log_probs));
  define_sharded_op(
      library,
      "sharded_fc_log_probs(Tensor input, Tensor weight, Tensor ids, Tensor? bias, "
      "int ignore_index, float? softcap, float temperature, bool entropy, float? workspace_mib, "
      "float? cosine_scale, Tensor? cosine_scale_tensor, Tensor shard, int num_classes, str group, "
      "bool replicated_input, bool verify_replicas, int? max_rows, bool sparse=False) "
      "-> (Tensor log_probs, Tensor logsumexp, Tensor entropy)",
      TORCH_FN(sharded_log_probs));
}

}  // namespace fc_softmax

FCLogProbs fc_log_probs(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& ids,
                        const std::optional<at::Tensor>& bias, const FCLogProbsOptions& options) {
  auto [log_probs, logsumexp, entropy] =
      fc_softmax::whole_log_probs(input, weight, ids, bias, options.ignore_index, options.softcap,
                                  options.temperature, options.entropy, options.workspace_mib);
  return {std::move(log_probs), std::move(logsumexp),
          options.entropy ? std::optional(std::move(entropy)) : std::nullopt};
}

}  // namespace torch_ext
