#include "fc_softmax/ranks/agreement.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <algorithm>
#include <unordered_set>

#include "core/launch.h"
#include "fc_softmax/ranks/shard_record.h"

namespace torch_ext::fc_softmax {
namespace {

constexpr std::string_view kHead = "DistributedFCSoftmax: ";
constexpr const char* kTogether =
    "Every rank of the group must make each call of the head, in validation too, and equally "
    "often: ddp.join() cannot stand in for it. A rank without rows passes an empty batch, and "
    "head.to_linear() gives a layer that one rank can use alone";
constexpr char kForeignShard[] =
    "the head holds another rank's shard. Each rank must load a file of its own, or use "
    "te.save_checkpoint. Before wrapping it in DDP, call te.exclude_from_ddp(model)";
constexpr char kEqualShards[] =
    "different classes have the same weights: the shards were broadcast, averaged, loaded from one "
    "rank or drawn from one seed. Leave the head out of syncs, save with te.full_state_dict, and "
    "draw with head.reset_parameters()";
constexpr char kEqualState[] =
    "different classes had the same gradient or optimizer state. Leave the head out of whatever "
    "averages gradients. Load an optimizer's state from each rank's own file, or from "
    "te.full_state_dict";
constexpr char kUnequalScales[] =
    "the ranks scaled their gradients by different factors. grad.norm(), and a .grad that you have "
    "replaced, cover one rank's classes. Clip with te.clip_grad_norm_, or with PyTorch's on the "
    "gradients that backward gave";

// Unlike hardware may round one norm differently.
constexpr double kScaleTolerance = 1e-5;

struct Header {
  int64_t mistaken;
  int64_t op;
  int64_t settings;
  int64_t best_count;
  int64_t rows;
  int64_t input_grad;
  int64_t any_grad;
  int64_t grad_mode;
  int64_t layer_grad;
  int64_t margins_grad;
  int64_t default_workspace;
  int64_t workspace_bytes;
  int64_t list_size;
  // These come from the device.
  ShardRecord record;
  int64_t fingerprint;
};

int64_t hash_op(const Declaration& declaration) {
  return static_cast<int64_t>(std::hash<std::string_view>()(declaration.op) >> 1);
}

// What must be the same on all ranks.
int64_t hash_settings(const Declaration& declaration) {
  Options options = declaration.options;
  // With static rows, a rank that needs no gradient cannot be given a backward to run.
  const bool runs_backward = options.static_rows && options.any_grad();
  options.workspace_bytes = 0;
  options.input_grad = options.weight_grad = options.bias_grad = false;
  options.default_workspace = options.needs_correct = options.sparse = false;
  if (!options.static_rows) options.margins_grad = false;
  const size_t hash = c10::get_hash(
      c10::ArrayRef<double>(options.reals()), c10::IntArrayRef(options.integers()),
      declaration.weight.size(-1), declaration.weight.scalar_type(), hash_op(declaration),
      declaration.mode, options.static_rows ? declaration.rows : 0,
      options.static_rows ? declaration.list_size : 0, runs_backward);
  return static_cast<int64_t>(hash >> 1);
}

bool has_record(const Declaration& declaration) {
  return declaration.record.numel() > 0;
}

at::Tensor whole_record(const Declaration& declaration) {
  const at::Tensor& weight = declaration.weight;
  const at::Tensor record =
      declaration.record.to(weight.device(), at::kLong, /*non_blocking=*/weight.is_cuda());
  return at::constant_pad_nd(record, {0, kShardRecordFields - record.numel()});
}

at::Tensor weight_fingerprint(const Declaration& declaration, bool every_class) {
  const at::Tensor& weight = declaration.weight;
  const bool sound = has_record(declaration) && declaration.mistake.empty();
  return fingerprint(sound ? weight : weight.new_empty({0}), every_class);
}

// The first exchange of a call is where a missing rank shows.
at::Tensor meet(const Group& group, const Declaration& declaration, const at::Tensor& words) {
  try {
    return group.all_gather(words);
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const c10::Error*>(&error);
    TORCH_CHECK(false, kHead, "another rank has failed, or did not join this call of ",
                declaration.op, ". ", kTogether, ". The backend said: ",
                known != nullptr ? known->what_without_backtrace() : error.what());
  }
}

// A device-side assertion, whose message CUDA limits to 254 characters.
template <size_t kLength>
void require(const at::Tensor& condition, const char (&message)[kLength]) {
  static_assert(kHead.size() + kLength < 255);
  at::_assert_async(condition.all(), c10::str(kHead, message));
}

Agreement agree_without_waiting(const Group& group, const Declaration& declaration) {
  const Options& options = declaration.options;
  const at::Tensor record = whole_record(declaration);
  const int64_t word = declaration.mistake.empty() ? hash_settings(declaration) : -1;
  const at::Tensor own = at::cat({record, weight_fingerprint(declaration, /*every_class=*/true),
                                  at::full({1}, word, record.options())});
  const at::Tensor all = meet(group, declaration, own).view({group.size(), -1});
  TORCH_CHECK(declaration.mistake.empty(), declaration.mistake);

  require(all.select(1, -1).eq(word), "another rank passed a bad argument or other options");
  if (has_record(declaration)) {
    const auto field = [&](size_t offset) {
      return all.select(1, static_cast<int64_t>(offset / sizeof(int64_t)));
    };
    const auto unique = [&](const at::Tensor& prints) {
      return prints.eq(0).logical_or_(prints.unsqueeze(1).eq(prints).sum(1).eq(1));
    };
    const Range classes = classes_of(group.rank(), group.size(), options.total_classes);
    require(record[0].eq(classes.begin), kForeignShard);
    const at::Tensor prints = field(sizeof(ShardRecord));
    require(unique(prints).logical_or_(prints.eq(field(offsetof(ShardRecord, loaded_fingerprint)))),
            kEqualShards);
    require(unique(field(offsetof(ShardRecord, suspect_fingerprint))), kEqualState);
    const at::Tensor scales = field(offsetof(ShardRecord, log_gradient_scale)).view(at::kDouble);
    require(scales.sub(scales[0]).abs_().gt(kScaleTolerance).logical_not_(), kUnequalScales);
  }
  return Agreement::of(options);
}

[[noreturn]] void raise_mistake(const Group& group, const Declaration& declaration, int64_t rank) {
  constexpr int64_t kLength = 512;
  std::string text = declaration.mistake;
  text.resize(kLength);
  const at::Tensor own = at::from_blob(text.data(), {kLength}, at::kChar);
  const at::Tensor texts = group.all_gather(own.to(declaration.weight.device())).cpu();
  text.assign(static_cast<const char*>(texts.const_data_ptr()) + rank * kLength, kLength);
  TORCH_CHECK(false, kHead, rank == group.rank() ? "" : "another rank passed a bad argument: ",
              text.substr(0, text.find('\0')), " (on rank ", rank, " of the group)");
}

void check_calls(const Declaration& declaration, c10::ArrayRef<Header> headers) {
  const Options& options = declaration.options;
  const Header& first = headers[0];
  for (int64_t rank = 0; const Header& header : headers) {
    const auto differ = [&] { return c10::str(kHead, "ranks 0 and ", rank, " differ in their "); };
    TORCH_CHECK(header.op == first.op, differ(), "calls, of which this one is ", declaration.op,
                ". ", kTogether);
    TORCH_CHECK(header.best_count == first.best_count, differ(), "options: topk's k is ",
                first.best_count, " and ", header.best_count, ". Pass the same k on all ranks");
    TORCH_CHECK(
        header.settings == first.settings, differ(), "options, sizes, dtype, autocast, ",
        "training or gradient mode, in whether a learned margin is a scalar (give that no "
        "dimension), or under max_rows in whether they need any gradient, in which layers are "
        "frozen, their workspace_mib or the length of their lists of ids. ",
        kTogether);
    TORCH_CHECK(!options.replicated_input || header.rows == first.rows, kHead,
                "with replicated_input=True every rank must pass the same rows, but rank 0 has ",
                first.rows, " and rank ", rank, " has ", header.rows);
    ++rank;
  }
  const auto* disabled = std::ranges::find(headers, 0, &Header::grad_mode);
  TORCH_CHECK(options.static_rows || disabled == headers.end() ||
                  std::ranges::none_of(headers, &Header::any_grad),
              kHead, "gradients are disabled on rank ", disabled - headers.begin(),
              ", but another rank needs them. ", kTogether);
}

// Whether two ranks have the same fingerprint, other than 0.
template <class FingerprintOf>
bool any_repeats(int64_t ranks, const FingerprintOf& fingerprint_of) {
  std::unordered_set<int64_t> seen;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const int64_t print = fingerprint_of(rank);
    if (print != 0 && !seen.insert(print).second) return true;
  }
  return false;
}

void check_shards(const Group& group, const Declaration& declaration,
                  c10::ArrayRef<Header> headers) {
  const int64_t ranks = group.size();
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const ShardRecord& record = headers[rank].record;
    const Range expected = classes_of(rank, ranks, declaration.options.total_classes);
    TORCH_CHECK(record.first_class == expected.begin && record.end_class == expected.end, kHead,
                "on rank ", rank, ", ", kForeignShard);
    const double gap = std::abs(record.log_gradient_scale - headers[0].record.log_gradient_scale);
    TORCH_CHECK(!(gap > kScaleTolerance), kHead, kUnequalScales);
  }
  TORCH_CHECK(
      !any_repeats(ranks, [&](int64_t rank) { return headers[rank].record.suspect_fingerprint; }),
      kHead, kEqualState);
  if (!any_repeats(ranks, [&](int64_t rank) { return headers[rank].fingerprint; })) return;

  // The few probes may have missed the only classes that training has told apart so far.
  const at::Tensor gathered =
      group.all_gather(weight_fingerprint(declaration, /*every_class=*/true)).cpu();
  const c10::IntArrayRef prints(gathered.const_data_ptr<int64_t>(), ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const int64_t print = prints[rank];
    TORCH_CHECK(print == 0 || print == headers[rank].record.loaded_fingerprint ||
                    std::ranges::count(prints, print) == 1,
                kHead, kEqualShards);
  }
}

// For calls that Python makes of plain collectives. Returns the most rows that a rank has, or
// under max_rows an empty tensor.
at::Tensor agree_on_call(std::string_view op, const at::Tensor& weight, const at::Tensor& record,
                         std::string_view group, int64_t num_classes, c10::SymInt rows,
                         int64_t mode, std::string_view mistake, bool replicated_input,
                         std::optional<int64_t> max_rows) {
  const Options options{.total_classes = num_classes,
                        .replicated_input = replicated_input,
                        .static_rows = max_rows.has_value()};
  at::Tensor nothing = at::empty({0}, weight.options().dtype(at::kLong));
  if (weight.is_meta()) return max_rows ? nothing : nothing.new_empty({});
  const int64_t declared = max_rows && !replicated_input ? *max_rows : rows.expect_int();
  const Agreement agreement =
      agree(Group(group), {op, options, weight, record, declared, std::string(mistake), mode});
  return max_rows ? nothing : at::full({}, agreement.max_rows, nothing.options().device(at::kCPU));
}

}  // namespace

Range classes_of(int64_t rank, int64_t ranks, int64_t total_classes) {
  const int64_t share = ceil_div(total_classes, ranks);
  return {std::min(rank * share, total_classes), std::min((rank + 1) * share, total_classes)};
}

Agreement agree(const Group& group, const Declaration& declaration) {
  const Options& options = declaration.options;
  const c10::Device device = declaration.weight.device();
  if (options.static_rows && runs_cuda_kernels(device)) {
    return agree_without_waiting(group, declaration);
  }
  const bool mistaken = !declaration.mistake.empty();
  const Agreement alone = Agreement::of(options);
  Header own{mistaken,
             hash_op(declaration),
             mistaken ? 0 : hash_settings(declaration),
             options.best_count,
             declaration.rows,
             options.input_grad,
             options.any_grad(),
             c10::GradMode::is_enabled(),
             alone.layer_grad,
             alone.margins_grad,
             alone.default_workspace,
             alone.workspace_bytes,
             declaration.list_size};
  const at::Tensor known =
      at::from_blob(&own, {offsetof(Header, record) / sizeof(int64_t)}, at::kLong);
  const at::Tensor words = at::cat({known.to(device), whole_record(declaration),
                                    weight_fingerprint(declaration, /*every_class=*/false)});
  const at::Tensor gathered = meet(group, declaration, words).cpu();
  const c10::ArrayRef headers(static_cast<const Header*>(gathered.const_data_ptr()), group.size());

  if (const auto* culprit = std::ranges::find(headers, 1, &Header::mistaken);
      culprit != headers.end()) {
    raise_mistake(group, declaration, culprit - headers.begin());
  }
  check_calls(declaration, headers);
  if (has_record(declaration)) check_shards(group, declaration, headers);
  const bool some_lack_grad = std::ranges::any_of(headers, &Header::any_grad) &&
                              !std::ranges::all_of(headers, &Header::any_grad);
  return {std::ranges::max(headers, {}, &Header::rows).rows,
          std::ranges::max(headers, {}, &Header::list_size).list_size,
          std::ranges::any_of(headers, &Header::input_grad) || some_lack_grad,
          std::ranges::any_of(headers, &Header::layer_grad),
          std::ranges::any_of(headers, &Header::margins_grad),
          std::ranges::all_of(headers, &Header::default_workspace),
          std::ranges::min(headers, {}, &Header::workspace_bytes).workspace_bytes};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  // Conservative analysis keeps TorchScript from dropping or reordering the collective inside.
  library.def(torch::schema(
      "_agree(str op, Tensor weight, Tensor record, str group, int num_classes, SymInt rows, "
      "int mode, str mistake, bool replicated_input, int? max_rows) -> Tensor",
      c10::AliasAnalysisKind::CONSERVATIVE));
  for (const c10::DispatchKey key :
       {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl("_agree", torch::dispatch(key, TORCH_FN(agree_on_call)));
  }
  library.impl("_agree", torch::dispatch(c10::kAutograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace torch_ext::fc_softmax
