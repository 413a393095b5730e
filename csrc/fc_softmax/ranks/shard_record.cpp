#include "fc_softmax/ranks/shard_record.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>

namespace torch_ext::fc_softmax {

at::Tensor fingerprint(const at::Tensor& shard, bool every_class) {
  constexpr int64_t kProbes = 256;
  constexpr int64_t kMixer = 0x2545'F491'4F6C'DD1D;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const auto integers = shard.options().dtype(at::kLong);
  if (shard.numel() == 0) return at::zeros({1}, integers);
  const int64_t classes = shard.size(0);
  const at::Tensor rows = shard.reshape({classes, -1});
  const int64_t probes = every_class ? std::max(classes, kProbes) : kProbes;
  // The probes run diagonally, so that no one feature decides.
  const at::Tensor places = at::arange(probes, integers);
  const at::Tensor columns = places.remainder(rows.size(1));
  const at::Tensor values = rows.index({places.mul(classes).div_(probes, "trunc"), columns});
  const at::Tensor numbers = values.nan_to_num(0);
  const at::Tensor differs = numbers.ne(rows[0].index_select(0, columns).nan_to_num_(0)).any();
  const at::Tensor bits = numbers.to(at::kDouble).view(at::kLong);
  const at::Tensor mixed = bits.bitwise_xor(bits.bitwise_right_shift(32)).add_(places).mul_(kMixer);
  return mixed.bitwise_xor(mixed.bitwise_right_shift(32)).sum(0, /*keepdim=*/true).mul_(differs);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_fingerprint(Tensor shard) -> Tensor",
              [](const at::Tensor& shard) { return fingerprint(shard, /*every_class=*/true); });
}

}  // namespace torch_ext::fc_softmax
