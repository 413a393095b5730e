// The random draw's cases through our C++ API and through ATen. Python hands over a case's tensors
// and a number of calls, and the whole loop runs here.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>
#include <torch_ext/ops.h>

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Forward = std::function<Tensors()>;

struct Case {
  std::string contender;  // "ours", or a peer's name in the Python draw
  Tensors inputs;         // an absent one is undefined
  std::map<std::string, c10::IValue> options;

  bool ours() const { return contender == "ours"; }

  template <typename T>
  std::optional<T> get(const std::string& name) const {
    return options.contains(name) ? std::optional(options.at(name).to<T>()) : std::nullopt;
  }

  template <typename T>
  T get(const std::string& name, const T& otherwise) const {
    return get<T>(name).value_or(otherwise);
  }
};

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

Tensors both(const std::tuple<Tensor, Tensor>& pair) {
  return {std::get<0>(pair), std::get<1>(pair)};
}

Tensor normalize(const Tensor& rows) {
  return rows / rows.norm(2, 1, true).clamp_min(1e-12);
}

Tensor stock_logits(const Tensor& input, const Tensor& weight, const Tensor& target,
                    const Tensor& bias, const torch_ext::FCSoftmaxOptions& options) {
  if (!options.cosine_scale) {
    const Tensor logits = at::linear(input, weight, bias);
    return options.softcap ? *options.softcap * (logits / *options.softcap).tanh() : logits;
  }
  const double scale = *options.cosine_scale, margin = options.arc_margin;
  Tensor logits = at::linear(scale * normalize(input), normalize(weight));
  if (margin == 0 && options.cos_margin == 0) return logits;
  const c10::List<std::optional<Tensor>> places(
      {at::arange(target.size(0), target.options()), target.clamp_min(0)});
  Tensor cosine = logits.index(places) / scale;
  if (margin != 0) {
    const Tensor sine = (1 - cosine * cosine).clamp_min(1e-30).sqrt();
    cosine =
        at::where(cosine > -std::cos(margin), cosine * std::cos(margin) - sine * std::sin(margin),
                  cosine - margin * std::sin(margin));
  }
  return logits.index_put_(places, (scale * (cosine - options.cos_margin)).to(logits.dtype()));
}

Tensor stock_loss(const Tensor& logits, const Tensor& target,
                  const torch_ext::FCSoftmaxOptions& options) {
  const bool mean = options.reduction == "mean", sum = options.reduction == "sum";
  const auto reduction = mean  ? at::Reduction::Mean
                         : sum ? at::Reduction::Sum
                               : at::Reduction::None;
  Tensor loss = at::cross_entropy_loss(logits, target, options.class_weight, reduction,
                                       options.ignore_index, options.label_smoothing);
  if (options.z_loss == 0) return loss;
  Tensor counts = target >= 0;
  if (options.class_weight) counts = counts * options.class_weight->take(target.clamp_min(0));
  const Tensor extra = logits.logsumexp(1).square() * counts * options.z_loss;
  return loss + (mean ? extra.sum() / counts.sum() : sum ? extra.sum() : extra);
}

Forward loss(const Case& c) {
  const torch_ext::FCSoftmaxOptions options{
      .class_weight = if_defined(c.inputs[4]),
      .reduction = c.get<std::string>("reduction", "mean"),
      .label_smoothing = c.get("label_smoothing", 0.0),
      .z_loss = c.get("z_loss", 0.0),
      .softcap = c.get<double>("softcap"),
      .cosine_scale = c.get<double>("cosine_scale"),
      .arc_margin = c.get("arc_margin", 0.0),
      .cos_margin = c.get("cos_margin", 0.0),
  };
  return [&in = c.inputs, ours = c.ours(), options]() -> Tensors {
    if (ours) return {torch_ext::fc_softmax_loss(in[0], in[1], in[2], if_defined(in[3]), options)};
    return {stock_loss(stock_logits(in[0], in[1], in[2], in[3], options), in[2], options)};
  };
}

std::function<Tensor(const Tensor&)> shuffler(const Case& c) {
  const auto groups = c.get<int64_t>("groups", 0);
  if (c.ours()) return [=](const Tensor& x) { return torch_ext::channel_shuffle(x, groups); };
  if (c.contender != "views")
    return [=](const Tensor& x) { return at::channel_shuffle(x, groups); };
  if (c.inputs[0].stride(1) != 1) {
    return
        [=](const Tensor& x) { return x.unflatten(1, {groups, -1}).transpose(1, 2).flatten(1, 2); };
  }
  return [=](const Tensor& x) {
    return x.movedim(1, -1).unflatten(-1, {groups, -1}).mT().flatten(-2).movedim(-1, 1);
  };
}

Forward channel_shuffle(const Case& c) {
  return [&c, shuffle = shuffler(c)]() -> Tensors { return {shuffle(c.inputs[0])}; };
}

Forward concat_shuffle(const Case& c) {
  const auto groups = c.get<int64_t>("groups", 0), channels = c.get<int64_t>("channels", 0);
  const bool split = c.get("split", false);
  const auto second = c.inputs.size() > 1 ? std::optional(c.inputs[1]) : std::nullopt;
  return [=, &in = c.inputs, ours = c.ours(), shuffle = shuffler(c)]() -> Tensors {
    if (ours && split)
      return both(torch_ext::concat_shuffle_split(in[0], second, channels, groups));
    if (ours) return {torch_ext::concat_shuffle(in[0], second, channels, groups)};
    const Tensor whole = shuffle(second ? at::cat(in, 1) : in[0]);
    if (!split) return {whole};
    return whole.split_with_sizes({channels / groups, channels - (channels / groups)}, 1);
  };
}

Forward extremum(const Case& c) {
  const bool maximum = c.get("maximum", false);
  const auto ties = c.get<std::string>("ties", "");
  return [=, &x = c.inputs[0], &y = c.inputs[1], ours = c.ours()]() -> Tensors {
    if (ours) return {maximum ? torch_ext::maximum(x, y, ties) : torch_ext::minimum(x, y, ties)};
    return {maximum ? at::maximum(x, y) : at::minimum(x, y)};
  };
}

Forward extremum_grad(const Case& c) {
  const bool maximum = c.get("maximum", false);
  const auto ties = c.get<std::string>("ties", "");
  const bool split = ties == "split", multiply = c.contender == "product";
  return [=, &x = c.inputs[0], &y = c.inputs[1], &grad = c.inputs[2],
          ours = c.ours()]() -> Tensors {
    if (ours)
      return both((maximum ? torch_ext::maximum_grad : torch_ext::minimum_grad)(x, y, grad, ties));
    const Tensor wins = maximum ? x >= y : x <= y;
    const Tensor to_x = multiply ? grad * wins : at::where(wins, grad, 0);
    if (split) to_x.addcmul_(grad, x == y, -0.5);
    return {to_x.sum_to_size(x.sizes()), (grad - to_x).sum_to_size(y.sizes())};
  };
}

Forward scatter(const Case& c) {
  const auto dim = c.get<int64_t>("dim", 0);
  const auto reduce = c.get<std::string>("reduce", "");
  const bool self = c.get("include_self", true), adds = reduce == "sum" && self;
  const bool replaces = reduce.empty(), by_rows = c.contender == "index";
  const Tensor& index = c.inputs[c.ours() ? 2 : by_rows ? 4 : 3];
  return [=, &input = c.inputs[0], &src = c.inputs[1], ours = c.ours()]() -> Tensors {
    if (ours) {
      const auto name = replaces ? std::nullopt : std::optional<std::string_view>(reduce);
      return {torch_ext::scatter(input, dim, index, src, name, self)};
    }
    if (replaces)
      return {by_rows ? input.index_copy(dim, index, src) : input.scatter(dim, index, src)};
    if (adds)
      return {by_rows ? input.index_add(dim, index, src) : input.scatter_add(dim, index, src)};
    return {by_rows ? input.index_reduce(dim, index, src, reduce, self)
                    : input.scatter_reduce(dim, index, src, reduce, self)};
  };
}

// Returns the last call's outputs, then the gradients of the inputs that require one.
Tensors repeat(const std::string& name, const Case& c, const Tensors& incoming, int64_t calls) {
  const std::map<std::string, Forward (*)(const Case&)> cases{
      {"loss", loss},
      {"channel_shuffle", channel_shuffle},
      {"concat_shuffle", concat_shuffle},
      {"extremum", extremum},
      {"extremum_grad", extremum_grad},
      {"scatter", scatter},
  };
  const Forward forward = cases.at(name)(c);
  Tensors leaves, results;
  for (const Tensor& input : c.inputs) {
    if (input.defined() && input.requires_grad()) leaves.push_back(input);
  }
  for (int64_t call = 0; call < calls; ++call) {
    results.clear();  // as in the Python loop, a call may reuse the last one's memory
    results = forward();
    if (leaves.empty()) continue;
    const Tensors grads = torch::autograd::grad(results, leaves, incoming);
    results.insert(results.end(), grads.begin(), grads.end());
  }
  return results;
}

// Only a boxed kernel can take options of any type.
void boxed_repeat(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::pop(*stack, 6);
  Case c{.contender = arguments[1].toStringRef()};
  for (const auto& input : arguments[2].toListRef()) {
    c.inputs.push_back(input.isNone() ? Tensor() : input.toTensor());
  }
  for (const auto& option : arguments[3].toGenericDict()) {
    c.options.emplace(option.key().toStringRef(), option.value());
  }
  stack->emplace_back(
      repeat(arguments[0].toStringRef(), c, arguments[4].toTensorVector(), arguments[5].toInt()));
}

}  // namespace

TORCH_LIBRARY(torch_ext_benchmarks, library) {
  library.def(
      "repeat(str name, str contender, Tensor?[] inputs, Dict(str, Any) options, "
      "Tensor[] incoming, int calls) -> Tensor[]",
      torch::CppFunction::makeFromBoxedFunction<&boxed_repeat>());
}
