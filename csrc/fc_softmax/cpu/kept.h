// The exponentials that forward keeps, to spare backward the logits' GEMM.
//
// Blocks of classes are kept or not as a whole. The bytes hold a header, then [kept blocks, rows]
// maxima, then [kept blocks, rows, class block] exponentials.
#pragma once

#include "fc_softmax/cpu/plan.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// Backward may run with other threads, strides or GEMMs than forward, so it is told the layout.
struct KeptHeader {
  int64_t class_block = 0;
  int64_t value_bytes = 0;

  static KeptHeader read(const Problem& problem) {
    if (problem.kept_bytes <= kKeptHeaderBytes) return {};
    return *static_cast<const KeptHeader*>(problem.kept);
  }

  void write(const Problem& problem) const {
    if (problem.kept_bytes > kKeptHeaderBytes) *static_cast<KeptHeader*>(problem.kept) = *this;
  }
};

template <class Gemm>
struct KeptTile {
  // exp(logit - maximum), times the correction and the softcap's slope, unless keeps_logits(). Null
  // if the tile is not kept.
  typename Gemm::Value* exponentials;
  typename Gemm::Acc* maxima;  // each row's running maximum when forward came by

  // If keeps_logits(), the same bytes hold logit - maximum, for which bfloat16 has too few digits.
  auto* logits() const {
    using Logit = std::conditional_t<Gemm::kVnni == 1, typename Gemm::Value, c10::Half>;
    return reinterpret_cast<Logit*>(exponentials);
  }
};

// Whether backward needs more of a logit than its exponential.
inline bool keeps_logits(const Formula& formula) {
  return formula.entropy || (formula.softcap != 0 && formula.label_smoothing != 0);
}

template <class Gemm>
class KeptTiles {
  using A = typename Gemm::Acc;
  using Value = typename Gemm::Value;
  static constexpr int64_t kPerLine = kCacheLine / sizeof(A);

 public:
  // The header has been written.
  explicit KeptTiles(const Plan<Gemm>& plan) : plan_(plan), blocks_(plan.classes.blocks()) {
    if (KeptHeader::read(plan.problem).value_bytes != sizeof(Value)) return;
    const int64_t row_bytes = plan.classes.block * sizeof(Value) + sizeof(A);
    const int64_t room = plan.problem.kept_bytes - kKeptHeaderBytes;
    kept_ = std::min(blocks_, room / std::max<int64_t>(plan.rows.count * row_bytes, 1));
  }

  bool has_all() const { return kept_ == blocks_; }

  // Kept blocks are spread evenly, so that every worker has as many to recompute.
  KeptTile<Gemm> at(Tile tile) const {
    if (kept_ == 0) return {};
    const int64_t block = tile.classes.begin / plan_.classes.block;
    const int64_t place = has_all() ? block : block * kept_ / blocks_;
    if (!has_all() && (block + 1) * kept_ / blocks_ == place) return {};
    A* maxima = static_cast<A*>(plan_.problem.kept) + kPerLine;
    A* after = maxima + round_up(kept_ * plan_.rows.count, kPerLine);
    const int64_t row = place * plan_.rows.count + tile.rows.begin;
    return {reinterpret_cast<Value*>(after) + row * plan_.classes.block, maxima + row};
  }

 private:
  const Plan<Gemm>& plan_;
  int64_t blocks_;
  int64_t kept_ = 0;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
