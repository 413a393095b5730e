// The row kernels of topk and of the log-probabilities. Both deal with a list of classes for each
// row, which the sweep leaves out.
#pragma once

#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

// Finds the columns of a row's list. An id that repeats gets its column only at its first place.
struct ListColumns : RowKernel {
  static constexpr bool kWarpPerItem = false;
  const int64_t* sorted_ids;  // [rows, size], stably
  const int64_t* places;      // where each was
  int64_t size;
  const int64_t* target_columns;
  int64_t first_class;
  int64_t class_count;
  int64_t* columns;
  int64_t* firsts;  // for each place, the first with its id; -1 for no class

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const int64_t start = row * size;
    for (int64_t at = start, first = 0; at < start + size; ++at) {
      const int64_t id = sorted_ids[at];
      const bool is_new = at == start || id != sorted_ids[at - 1];
      if (is_new) first = id >= 0 ? places[at] : -1;
      const int64_t column = id - first_class;
      const bool is_here = is_new && column >= 0 && column < class_count &&
                           column != target_columns[row] && target_columns[row] != kIgnored;
      columns[start + places[at]] = is_here ? column : kElsewhere;
      firsts[start + places[at]] = first;
    }
  }
};

// Adds the logits of this rank's listed classes to its statistics.
struct MergeListed : RowKernel {
  static constexpr bool kWarpPerItem = false;
  const int64_t* columns;
  const void* logits;
  int64_t size;
  void* stats;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    RowStats<A> all = static_cast<RowStats<A>*>(stats)[row];
    for (int64_t at = row * size; at < (row + 1) * size; ++at) {
      if (columns[at] < 0) continue;
      const A logit = static_cast<const A*>(logits)[at];
      if (logit != kMasked<A>) all.merge({logit, 1});
    }
    static_cast<RowStats<A>*>(stats)[row] = all;
  }
};

// Turns each row's best logits into log-probabilities, in place.
struct ToLogProbs : RowKernel {
  static constexpr bool kWarpPerItem = false;
  static constexpr int64_t kSpan = 32;  // logits per item
  StatsByRank stats;
  int64_t first_row;  // among those of `stats`
  int64_t count;
  void* logits;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const int64_t spans = ceil_div(count, kSpan);
    const int64_t row = item / spans;
    const int64_t first = item % spans * kSpan;
    const int64_t end = first + kSpan < count ? first + kSpan : count;
    const RowStats<A> merged = stats.merged<A>(first_row + row);
    const A log_total = std::log(merged.exp_sum);
    A* values = static_cast<A*>(logits) + row * count;
    for (int64_t i = first; i < end; ++i) values[i] = values[i] - merged.max - log_total;
  }
};

// A row's softmax over all classes.
template <class A>
struct RowSoftmax {
  A max;
  A total;     // of exp(logit - max)
  A rest;      // the same without the class at `top`, which keeps a confident row's digits
  A mean_gap;  // the expected max - logit
  A top;       // the place in the list of the largest logit, or -1 if that is not listed
};
constexpr int64_t kRowSoftmaxFields = 5;

// The lists of all ranks' classes. A logit stands at the first place that has its id.
struct ListedLogits {
  const void* logits;
  const int64_t* firsts;
  int64_t size;

  TE_HOST_DEVICE int64_t first(int64_t row, int64_t place) const {
    return firsts[row * size + place];
  }

  template <class A>
  TE_HOST_DEVICE A logit(int64_t row, int64_t place) const {
    return static_cast<const A*>(logits)[row * size + place];
  }
};

struct CombineListed : RowKernel {
  static constexpr bool kWarpPerItem = false;
  StatsByRank stats;
  ListedLogits listed;
  void* softmaxes;
  void* log_probs;
  void* logsumexps;
  void* entropies;  // or null

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const RowStats<A> swept = stats.merged<A>(row);
    A max = swept.max;
    int64_t top = -1;
    for (int64_t place = 0; place < listed.size; ++place) {
      if (listed.first(row, place) != place || !(listed.logit<A>(row, place) > max)) continue;
      max = listed.logit<A>(row, place);
      top = place;
    }
    A rest = swept.exp_sum * std::exp(swept.max - max);
    A gaps = swept.entropy_sum_at_max(max);
    for (int64_t place = 0; place < listed.size; ++place) {
      if (listed.first(row, place) != place || place == top) continue;
      const A gap = max - listed.logit<A>(row, place);
      const A exponential = std::exp(-gap);
      rest += exponential;
      if (exponential != 0) gaps += exponential * gap;
    }
    const A total = top >= 0 ? 1 + rest : rest;
    const A log_total = top >= 0 ? std::log1p(rest) : std::log(total);
    static_cast<RowSoftmax<A>*>(softmaxes)[row] = {max, total, rest, gaps / total, A(top)};
    static_cast<A*>(logsumexps)[row] = max + log_total;
    if (entropies != nullptr) static_cast<A*>(entropies)[row] = log_total + gaps / total;
    for (int64_t place = 0; place < listed.size; ++place) {
      const int64_t first = listed.first(row, place);
      static_cast<A*>(log_probs)[row * listed.size + place] =
          first < 0 ? 0 : listed.logit<A>(row, first) - max - log_total;
    }
  }
};

// With incoming gradients g_k of the log-probabilities, a of the logsumexp and b of the entropy,
// that of logit j is
//   p_j (a - sum_k g_k + b (max - logit_j - mean_gap)) + the g_k of the places that hold j.
struct ListedGrads : RowKernel {
  static constexpr bool kWarpPerItem = false;
  ListedLogits listed;
  const void* softmaxes;
  const int64_t* target_columns;  // which tell the ranks' padding
  const void* incoming;           // [rows, size + 2]: g, a and b
  void* row_grads;
  void* listed_grads;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const RowSoftmax<A> softmax = static_cast<const RowSoftmax<A>*>(softmaxes)[row];
    const auto top = static_cast<int64_t>(softmax.top);
    const A* given = static_cast<const A*>(incoming) + row * (listed.size + 2);
    A* grads = static_cast<A*>(listed_grads) + row * listed.size;
    A of_top = 0;
    A of_rest = 0;
    for (int64_t place = 0; place < listed.size; ++place) {
      const int64_t first = listed.first(row, place);
      grads[place] = 0;
      if (first < 0) continue;
      grads[first] += given[place];
      (first == top ? of_top : of_rest) += given[place];
    }
    const A entropy = given[listed.size + 1] / softmax.total;
    const A without_top =
        (given[listed.size] - of_rest) / softmax.total - entropy * softmax.mean_gap;
    const RowGrad<A> grad{
        .max = softmax.max, .softmax = without_top - of_top / softmax.total, .entropy = entropy};
    static_cast<RowGrad<A>*>(row_grads)[row] =
        target_columns[row] == kIgnored ? RowGrad<A>() : grad;
    for (int64_t place = 0; place < listed.size; ++place) {
      if (listed.first(row, place) != place) continue;
      const A gap = softmax.max - listed.logit<A>(row, place);
      const A exponential = std::exp(-gap);
      if (place == top) {
        grads[place] = without_top + of_top * softmax.rest / softmax.total;
      } else if (exponential != 0) {
        grads[place] += exponential * (grad.softmax + entropy * gap);
      }
    }
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_QUERY_KERNEL(APPLY) \
  APPLY(fc_softmax::ListColumns);       \
  APPLY(fc_softmax::MergeListed);       \
  APPLY(fc_softmax::ToLogProbs);        \
  APPLY(fc_softmax::CombineListed);     \
  APPLY(fc_softmax::ListedGrads)

namespace torch_ext {
TE_FOR_EACH_QUERY_KERNEL(TE_DECLARE_KERNEL);
}
