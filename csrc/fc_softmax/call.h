// What all public ops do first: they check a call on all ranks, and flatten its rows.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/library.h>
#include <torch_ext/fc_softmax.h>

#include "fc_softmax/shard.h"

namespace torch_ext::fc_softmax {

// Where a head's classes are. The default is a whole layer in one process.
struct Placement {
  MaybeTensor shard;
  std::optional<int64_t> total_classes;
  std::string_view group;
  bool replicated_input = false;
  bool verify_replicas = false;
  std::optional<int64_t> max_rows;
};

struct Call {
  Options options;
  at::Tensor input;  // [rows, features]
  // [rows + 1] Margins, if any of them is a tensor. The last row has those that are scalars, and
  // gets their gradient. The other rows have zeros in their place.
  MaybeTensor margins;
  MaybeTensor lists;  // [rows, any number] of int64: class ids, or kNoClass
  c10::SymInt rank_rows;
  c10::SymInt swept_rows;
  std::optional<int64_t> planned_rows;  // those or their bound, the same on all ranks, if known
  Agreement agreed;
};

// `finish` makes the op's own checks and settings. The lists may come back longer.
Call accept(const char* op, const at::Tensor& input, const at::Tensor& weight,
            const MaybeTensor& bias, const FCSoftmaxOptions& given, const Placement& placement,
            bool is_differentiable, c10::function_ref<void(Call&)> finish);

// A value for each row of `input`, or with `trailing` = 1 a list, to one dimension for the rows.
at::Tensor flatten_rows(const at::Tensor& tensor, int64_t trailing);
// And back.
at::Tensor unflatten_rows(const at::Tensor& tensor, const at::Tensor& input);

// Each row's Margins, from Call::margins.
at::Tensor margins_by_row(const MaybeTensor& margins);

// Conservative analysis keeps TorchScript from dropping or reordering the collectives inside.
template <class Function>
void define_sharded_op(torch::Library& library, const char* schema, Function function) {
  library.def(torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE), function);
}

}  // namespace torch_ext::fc_softmax
