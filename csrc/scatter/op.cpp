#include "scatter/op.h"

#include <ATen/Context.h>
#include <ATen/TensorUtils.h>
#include <torch/library.h>

#include <mutex>

#include "core/allocate.h"
#include "core/launch.h"

namespace torch_ext {
namespace scattering {
namespace {

using at::Tensor;

// As in PyTorch, a scalar counts as a vector of one element.
template <class Int>
c10::ArrayRef<Int> at_least_1d(c10::ArrayRef<Int> sizes) {
  static const Int one = 1;
  return sizes.empty() ? c10::ArrayRef<Int>(one) : sizes;
}

// Returns dim, counted from the front.
int64_t check_index(const Tensor& input, int64_t dim, const Tensor& index,
                    c10::SymIntArrayRef src_sizes) {
  const ScalarType dtype = index.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kLong || dtype == at::kInt || dtype == at::kUInt32,
                   "scatter: expected index to be int32, int64 or uint32, but got ", dtype);
  TORCH_CHECK(index.device() == input.device(), "scatter: expected index on input's device, ",
              input.device(), ", but got ", index.device());

  const auto slots = at_least_1d(input.sym_sizes());
  const auto items = at_least_1d(index.sym_sizes());
  const auto sources = at_least_1d(src_sizes);
  const int64_t rank = std::ssize(slots);
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, "scatter: expected dim in [", -rank, ", ", rank,
                    "), but got ", dim);
  if (dim < 0) dim += rank;
  if (TORCH_GUARD_OR_FALSE(index.sym_numel().sym_eq(0))) return dim;

  TORCH_CHECK(items.size() == slots.size() && sources.size() == slots.size(),
              "scatter: expected input, index and src to have as many dimensions, but got shapes ",
              input.sym_sizes(), ", ", index.sym_sizes(), " and ", src_sizes);
  for (int64_t d = 0; d < rank; ++d) {
    TORCH_SYM_CHECK(items[d].sym_le(sources[d]),
                    "scatter: expected index to be no larger than src ", src_sizes, ", but got ",
                    index.sym_sizes());
    if (d == dim) continue;
    TORCH_SYM_CHECK(items[d].sym_le(slots[d]),
                    "scatter: expected index to be no larger than input ", input.sym_sizes(),
                    " apart from dim ", dim, ", but got ", index.sym_sizes());
  }
  return dim;
}

void check_like(const Tensor& tensor, const char* name, const Tensor& input) {
  TORCH_CHECK(tensor.scalar_type() == input.scalar_type() && tensor.device() == input.device(),
              "scatter: expected ", name, " to have input's dtype and device, ",
              input.scalar_type(), " on ", input.device(), ", but got ", tensor.scalar_type(),
              " on ", tensor.device());
}

void check_dtype(ScalarType dtype, Mode mode) {
  TORCH_CHECK_TYPE(is_floating(dtype) || dtype == at::kLong || dtype == at::kInt ||
                       dtype == at::kShort || dtype == at::kChar || dtype == at::kByte ||
                       dtype == at::kBool,
                   "scatter: expected input to be float16 to float64, bfloat16, int8 to int64, "
                   "uint8 or bool, but got ",
                   dtype);
  TORCH_CHECK_TYPE(dtype != at::kBool || mode != Mode::Mean,
                   "scatter: expected input to hold numbers for a mean, but got ", dtype);
}

// Presents tensors to the kernels as [outer, middle, inner], cut down to the part that the index
// spans, and keeps alive what it had to copy.
class Layout {
 public:
  Layout(const Tensor& input, int64_t dim, const Tensor& index)
      : device_(input.device()), dim_(dim), items_(at_least_1d(index.sizes())), slots_(items_) {
    slots_[dim] = at_least_1d(input.sizes())[dim];
    TORCH_CHECK(slots_[dim] > 0, "scatter: expected an empty index, as input is empty along dim ",
                dim, ", but got shape ", index.sizes());
    TORCH_CHECK(items_[dim] < std::numeric_limits<Count>::max(),
                "scatter: expected index to be shorter than 2^32 - 1 along dim, but got ",
                items_[dim]);
    index_ = item_view(index);
  }

  View item_view(const Tensor& tensor) { return view(tensor, items_); }
  View slot_view(const Tensor& tensor) { return view(tensor, slots_); }
  View item_result(const Tensor& tensor) { return result(tensor, items_); }
  View slot_result(const Tensor& tensor) { return result(tensor, slots_); }

  bool spans_src(const Tensor& src) const { return at_least_1d(src.sizes()).equals(items_); }
  bool spans_input(const Tensor& input) const { return at_least_1d(input.sizes()).equals(slots_); }

  Problem problem(Mode mode, bool include_self) const {
    const auto [outers, positions, inners] = collapse(items_);
    return {outers, slots_[dim_], positions, inners, mode, include_self, index_};
  }

  // On CUDA, floating-point atomics would combine in an order that differs from run to run.
  SortedIndex sort_if_deterministic(const Problem& problem) {
    if (!runs_cuda_kernels(device_) || !at::globalContext().deterministicAlgorithms()) return {};
    const int64_t inners = problem.moves_rows() ? 1 : problem.inners;
    const Tensor index =
        kept_.front()
            .as_strided({problem.outers, inners, problem.positions},
                        {index_.outer_stride, index_.inner_stride, index_.middle_stride})
            .to(at::kLong);
    const auto [slots, positions] =
        index.add(index.lt(0), problem.slots).sort(/*stable=*/true, -1, /*descending=*/false);
    const auto keep = [&](const Tensor& tensor) {
      return kept_.emplace_back(tensor.contiguous()).const_data_ptr<int64_t>();
    };
    return {keep(slots), keep(positions)};
  }

  // Runs the kernel, and puts the results that span only part of their tensors in place.
  template <class Args>
  void run(Args args) {
    std::mutex mutex;
    const auto allocate_bytes = [&](int64_t bytes) {
      const std::scoped_lock lock(mutex);
      return kept_.emplace_back(allocate({bytes}, at::device(device_).dtype(at::kByte)))
          .mutable_data_ptr();
    };
    args.allocate = allocate_bytes;
    launch(device_, args);
    for (const auto& [whole, part] : parts_) corner(whole, part.sizes()).copy_(part);
  }

 private:
  static Tensor corner(const Tensor& tensor, c10::IntArrayRef sizes) {
    return tensor.as_strided(sizes, at_least_1d(tensor.strides()));
  }

  std::array<int64_t, 3> collapse(c10::IntArrayRef sizes) const {
    return {c10::multiply_integers(sizes.slice(0, dim_)), sizes[dim_],
            c10::multiply_integers(sizes.slice(dim_ + 1))};
  }

  // A tensor whose dimensions do not merge into three is copied.
  View view(const Tensor& tensor, c10::IntArrayRef sizes) {
    if (!tensor.defined()) return {};
    const at::DimVector collapsed(c10::IntArrayRef{collapse(sizes)});
    const ScalarType dtype = tensor.scalar_type() == at::kBool ? at::kByte : tensor.scalar_type();
    const auto strides = at::detail::computeStride(sizes, at_least_1d(tensor.strides()), collapsed);
    if (!strides) {
      const Tensor copy = allocate(c10::fromIntArrayRefSlow(sizes), tensor.options());
      return view(copy.copy_(corner(tensor, sizes)), sizes);
    }
    kept_.push_back(tensor);
    return {const_cast<void*>(tensor.const_data_ptr()), (*strides)[0], (*strides)[1], (*strides)[2],
            dtype};
  }

  View result(const Tensor& tensor, c10::IntArrayRef sizes) {
    if (!tensor.defined() || at_least_1d(tensor.sizes()).equals(sizes)) return view(tensor, sizes);
    parts_.emplace_back(tensor, allocate(c10::fromIntArrayRefSlow(sizes), tensor.options()));
    return view(parts_.back().second, sizes);
  }

  c10::Device device_;
  int64_t dim_;
  at::DimVector items_, slots_;
  View index_;
  c10::SmallVector<Tensor, 8> kept_;  // the first is the index
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> parts_;
};

Tensor forward(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src,
               std::optional<std::string_view> reduce, bool include_self) {
  Mode mode = parse_mode(reduce);
  check_dtype(input.scalar_type(), mode);
  check_like(src, "src", input);
  dim = check_index(input, dim, index, src.sym_sizes());
  Tensor output = allocate(input.sym_sizes(), input.options());
  if (input.is_meta()) return output;
  if (index.numel() == 0) return output.copy_(input);

  Layout layout(input, dim, index);
  if (!layout.spans_input(input)) output.copy_(input);
  if (input.scalar_type() == at::kBool && mode == Mode::Sum) mode = Mode::Max;
  Forward args{layout.problem(mode, include_self && mode != Mode::Replace)};
  args.problem.src = layout.item_view(src);
  args.problem.output = layout.slot_result(output);
  args.problem.input = layout.slot_view(input);
  if (is_floating(input.scalar_type()) && mode != Mode::Replace && !is_extreme(mode)) {
    args.sorted = layout.sort_if_deterministic(args.problem);
  }
  layout.run(args);
  return output;
}

Tensor saved_tensor(const std::optional<Tensor>& tensor, bool needed, const char* name,
                    const Tensor& grad, c10::SymIntArrayRef sizes) {
  if (!needed) return {};
  TORCH_CHECK(tensor && tensor->defined(), "scatter: backward needs ", name, ", but got None");
  check_like(*tensor, name, grad);
  TORCH_CHECK(grad.is_meta() || tensor->sym_sizes() == sizes, "scatter: backward expected ", name,
              " of shape ", sizes, ", but got ", tensor->sym_sizes());
  return *tensor;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, int64_t dim, const Tensor& index,
                                    c10::SymIntArrayRef src_sizes,
                                    const std::optional<Tensor>& saved_input,
                                    const std::optional<Tensor>& saved_src,
                                    const std::optional<Tensor>& saved_output,
                                    std::optional<std::string_view> reduce, bool include_self,
                                    std::array<bool, 2> wanted) {
  const Mode mode = parse_mode(reduce);
  include_self = include_self && mode != Mode::Replace;
  TORCH_CHECK_TYPE(is_floating(grad.scalar_type()),
                   "scatter: backward expected a floating-point grad, but got ",
                   grad.scalar_type());
  dim = check_index(grad, dim, index, src_sizes);
  const bool by_value = gradient_needs_values(mode);
  const auto sizes = grad.sym_sizes();
  const Tensor input = saved_tensor(saved_input, by_value && include_self, "input", grad, sizes);
  const Tensor src = saved_tensor(saved_src, by_value, "src", grad, src_sizes);
  const Tensor output = saved_tensor(saved_output, is_extreme(mode), "output", grad, sizes);

  Tensor grad_input;
  if (wanted[0] && mode == Mode::Prod && !include_self) {
    grad_input = std::get<0>(
        backward(grad, dim, index, src_sizes, {}, {}, {}, "sum", include_self, {true, false}));
    wanted[0] = false;
  } else if (wanted[0]) {
    grad_input = allocate(sizes, grad.options());
  }
  const Tensor grad_src = wanted[1] ? allocate(src_sizes, grad.options()) : Tensor();
  if (grad.is_meta()) return {grad_input, grad_src};

  std::optional<Layout> layout;
  if (index.numel() > 0) layout.emplace(grad, dim, index);
  const bool passes_through = mode == Mode::Sum && include_self;
  if (wanted[0] && (passes_through || !layout || !layout->spans_input(grad)))
    grad_input.copy_(grad);
  if (wanted[1] && (!layout || !layout->spans_src(grad_src))) grad_src.zero_();
  wanted[0] = wanted[0] && !passes_through;
  if (!layout || !(wanted[0] || wanted[1])) return {grad_input, grad_src};

  Backward args{layout->problem(mode, include_self)};
  args.problem.input = layout->slot_view(input);
  args.problem.src = layout->item_view(src);
  args.problem.output = layout->slot_view(output);
  args.gradients = {layout->slot_view(grad), layout->slot_result(wanted[0] ? grad_input : Tensor()),
                    layout->item_result(grad_src)};
  if (mode == Mode::Prod) args.sorted = layout->sort_if_deterministic(args.problem);
  layout->run(args);
  return {grad_input, grad_src};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "scatter(Tensor input, int dim, Tensor index, Tensor src, str? reduce=None, "
      "bool include_self=True) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_scatter_backward(Tensor grad, int dim, Tensor index, SymInt[] src_sizes, Tensor? input, "
      "Tensor? src, Tensor? output, str? reduce, bool include_self, bool[2] wanted) "
      "-> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::kCPU, c10::kCUDA, c10::kMeta}) {
    library.impl("scatter", torch::dispatch(key, TORCH_FN(forward)));
    library.impl("_scatter_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
}

}  // namespace scattering

at::Tensor scatter(const at::Tensor& input, int64_t dim, const at::Tensor& index,
                   const at::Tensor& src, std::optional<std::string_view> reduce,
                   bool include_self) {
  static const auto op = find_op<decltype(scatter)>("torch_ext::scatter");
  return op.call(input, dim, index, src, reduce, include_self);
}

}  // namespace torch_ext
