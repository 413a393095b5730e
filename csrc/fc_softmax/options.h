#pragma once

#include <c10/util/ArrayRef.h>

#include <array>
#include <tuple>

#include "core/dtype.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

enum class LossReduction : uint8_t { None, Mean, Sum };

// Everything about a call that is no tensor. Internal ops take it as two lists of numbers.
struct Options {
  Formula formula;
  double sample_rate = 1;
  double workspace_bytes = 0;
  LossReduction reduction = LossReduction::None;
  int64_t ignore_index = -100;
  int64_t total_classes = 0;
  int64_t best_count = 0;  // topk's k
  ScalarType gemm_dtype = ScalarType::Float;
  bool replicated_input = false;
  bool verify_replicas = false;
  bool static_rows = false;  // max_rows is set, so nothing may wait for the device
  bool input_grad = false;   // on any rank
  bool weight_grad = false;
  bool bias_grad = false;
  bool default_workspace = false;  // the user gave no cap, so workspace_bytes may shrink
  int64_t block_rows = 0;          // see loss/planner.h
  bool sums_classes = false;       // likewise
  bool corrects_sample = false;    // by log q
  bool needs_correct = true;       // whether RowStats::max has to be that of the uncorrected logits
  bool sparse = false;             // the layer's gradients keep a row for each class of the sample
  bool has_margins = false;        // Margins for each row replace the formula's numbers
  bool margins_grad = false;
  bool scale_grad = false;  // implies margins_grad and input_grad
  bool has_lists = false;   // see SweepInputs::listed
  // How many margins are scalars that get a gradient. It is here for the ranks to compare: one with
  // a single row may take a scalar of shape [1] for that row's own.
  int64_t learned_scalar_margins = 0;

  ScalarType accumulator_dtype() const {
    return gemm_dtype == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  RowKernel items(int64_t count) const { return {count, gemm_dtype == ScalarType::Double}; }

  bool any_grad() const { return input_grad || weight_grad || bias_grad || margins_grad; }

  std::array<double, 9> reals() const {
    return std::apply([](auto... field) { return std::array{field...}; }, real_fields(*this));
  }

  std::array<int64_t, 23> integers() const {
    return std::apply([](auto... field) { return std::array{static_cast<int64_t>(field)...}; },
                      integer_fields(*this));
  }

  // Exported programs store the lists, so they may only grow at the end. An option that a stored
  // list lacks keeps its default.
  static Options unpack(c10::ArrayRef<double> reals, c10::ArrayRef<int64_t> integers) {
    Options options;
    const auto assign = [](auto fields, auto values) {
      TORCH_CHECK(values.size() <= std::tuple_size_v<decltype(fields)>,
                  "torch_ext: this program was made by a newer version of torch_ext");
      size_t next = 0;
      const auto take = [&]<class T>(T& field) {
        if (next < values.size()) field = static_cast<T>(values[next++]);
      };
      std::apply([&](auto&... field) { (take(field), ...); }, fields);
    };
    assign(real_fields(options), reals);
    assign(integer_fields(options), integers);
    return options;
  }

 private:
  static constexpr auto real_fields = [](auto& self) {
    auto& formula = self.formula;
    return std::tie(formula.label_smoothing, formula.z_loss, formula.softcap, formula.cosine_scale,
                    formula.arc_margin, formula.cos_margin, self.sample_rate, self.workspace_bytes,
                    formula.dot_scale);
  };

  static constexpr auto integer_fields = [](auto& self) {
    return std::tie(self.reduction, self.ignore_index, self.total_classes, self.best_count,
                    self.gemm_dtype, self.replicated_input, self.verify_replicas, self.static_rows,
                    self.input_grad, self.weight_grad, self.bias_grad, self.default_workspace,
                    self.block_rows, self.sums_classes, self.corrects_sample, self.needs_correct,
                    self.sparse, self.has_margins, self.margins_grad, self.scale_grad,
                    self.has_lists, self.formula.entropy, self.learned_scalar_margins);
  };
};

}  // namespace torch_ext::fc_softmax
