// Differentiates the ops from C++, and compares the gradients with those of ATen's own ops.
#include <ATen/ops/channel_shuffle.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch_ext/ops.h>

#include <iostream>

int main() try {
  const auto parameter = [](at::IntArrayRef shape) {
    return at::randn(shape, at::kDouble).requires_grad_();
  };
  const at::Tensor x = parameter({8, 6, 5});
  const at::Tensor limit = parameter({6, 1});
  const at::Tensor weight = parameter({100, 30});
  const at::Tensor index = at::randint(6, x.sizes(), at::kLong);
  const at::Tensor target = at::randint(100, {8}, at::kLong);

  at::Tensor ours = torch_ext::minimum(torch_ext::channel_shuffle(x, 2), limit);
  ours = torch_ext::scatter(ours, 1, index, x, "sum").flatten(1);
  ours = torch_ext::fc_softmax_loss(ours, weight, target);

  at::Tensor stock = at::channel_shuffle(x, 2).minimum(limit);
  stock = stock.scatter_add(1, index, x).flatten(1);
  stock = at::cross_entropy_loss(at::linear(stock, weight), target);

  const auto actual = torch::autograd::grad({ours}, {x, limit, weight});
  const auto expected = torch::autograd::grad({stock}, {x, limit, weight});
  for (size_t i = 0; i < actual.size(); ++i) {
    TORCH_CHECK(actual[i].allclose(expected[i], 1e-9, 1e-10), "gradient ", i, " differs");
  }
  std::cout << "loss " << ours.item<double>() << ", and all gradients agree with ATen's\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
