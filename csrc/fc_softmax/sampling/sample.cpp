#include "fc_softmax/sampling/sample.h"

#include <ATen/ops/rand.h>
#include <torch/csrc/autograd/graph_task.h>

#include "core/allocate.h"
#include "core/launch.h"
#include "fc_softmax/sampling/kernels.h"

namespace torch_ext::fc_softmax {
namespace {

// Finding out where the padding begins means waiting for the device. Where that is ruled out, the
// sample fills its capacity.
bool may_pad(c10::Device device, const Options& options) {
  return device.is_cpu() || !options.static_rows;
}

}  // namespace

void check_counts(const Counts& counts, const at::Tensor& weight) {
  const auto is = [&](const MaybeTensor& tensor, ScalarType dtype, c10::SymIntArrayRef sizes) {
    return tensor && tensor->scalar_type() == dtype && tensor->sym_sizes() == sizes &&
           tensor->device() == weight.device() && tensor->is_contiguous();
  };
  TORCH_CHECK(
      is(counts.by_class, at::kInt, {weight.sym_size(0), 2}) && is(counts.steps, at::kLong, {}),
      "DistributedFCSoftmax: expected class_counts to be int32 of shape [", weight.sym_size(0),
      ", 2], and counted_steps an int64 scalar, both contiguous and on the weight's device");
}

int64_t sample_share(int64_t classes, const Options& options) {
  const int64_t share = std::llround(options.sample_rate * static_cast<double>(classes));
  return std::min(classes, std::max<int64_t>(share, 1));
}

c10::SymInt sample_capacity(const c10::SymInt& rows, int64_t classes, const Options& options) {
  if (options.sample_rate == 1) return 0;
  return rows.min(classes).max(sample_share(classes, options));
}

at::Tensor draw_seed(const at::Tensor& weight) {
  return at::rand({DrawSample::kSeedWords}, weight.options().dtype(at::kFloat));
}

Sample draw_sample(const at::Tensor& seed, const at::Tensor& targets, const Group& group,
                   const Options& options, const Counts& counts) {
  const Range own = classes_of(group.rank(), group.size(), options.total_classes);
  const int64_t rows = targets.size(0);
  const int64_t capacity = sample_capacity(rows, own.size(), options).expect_int();
  const at::Tensor elsewhere = targets.lt(own.begin)
                                   .logical_or_(targets.ge(own.end))
                                   .logical_or_(targets.eq(options.ignore_index));
  const at::Tensor sorted =
      std::get<0>(targets.sub(own.begin).masked_fill_(elsewhere, own.size()).sort());
  const at::Tensor is_new = sorted.lt(own.size());
  is_new.slice(0, 1).logical_and_(sorted.slice(0, 1).ne(sorted.slice(0, 0, -1)));
  const at::Tensor distinct = is_new.cumsum(0);
  const c10::Device device = targets.device();
  const SampleSizes sizes{sorted.const_data_ptr<int64_t>(), distinct.const_data_ptr<int64_t>(),
                          rows, own.size(),
                          may_pad(device, options) ? sample_share(own.size(), options) : capacity};

  const bool corrects = options.corrects_sample;
  auto* by_class =
      corrects ? static_cast<ClassCount*>(counts.by_class.value().data_ptr()) : nullptr;
  const int64_t* step = corrects ? counts.steps.value().const_data_ptr<int64_t>() : nullptr;
  const bool is_counted = corrects && torch::autograd::get_current_graph_task_id() == -1;
  if (is_counted) counts.steps.value().add_(1);

  const Sample sample{
      allocate({capacity}, targets.options()),
      allocate({corrects ? capacity : 0}, targets.options().dtype(options.accumulator_dtype()))};
  auto* ids = sample.classes.data_ptr<int64_t>();
  launch(device, DrawSample{options.items(rows + ceil_div(capacity, DrawSample::kSpan)), sizes,
                            static_cast<const uint32_t*>(seed.const_data_ptr()),
                            std::min(seed.numel(), DrawSample::kSeedWords), group.rank(), capacity,
                            ids, is_counted ? by_class : nullptr, step});
  launch(device, CorrectSample{options.items(sample.correction.numel()), sizes, ids, by_class, step,
                               sample.correction.data_ptr()});
  return sample;
}

Sample unpadded(const Sample& sample, int64_t classes, const Options& options) {
  if (options.sample_rate == 1) return {};
  int64_t size = sample.classes.size(0);
  if (size > sample_share(classes, options) && may_pad(sample.classes.device(), options)) {
    size = sample.classes.lt(classes).sum().item<int64_t>();
  }
  const bool corrects = options.corrects_sample && sample.correction.defined();
  return {sample.classes.narrow(0, 0, size),
          corrects ? sample.correction.narrow(0, 0, size) : at::Tensor()};
}

}  // namespace torch_ext::fc_softmax
