// The sums that become the gradient of the rows or of the classes.
#pragma once

#include <c10/util/ArrayRef.h>

#include "fc_softmax/cpu/vectors.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// One worker's sums for a block of the outer axis, or a team's for all of the inner axis. Those
// that are not wanted are null.
template <class A>
struct Sums {
  A* vectors;
  double* bias;  // in double, as its terms cancel all but a few digits
  int64_t stride;
  int64_t origin = 0;

  A* vector(int64_t index) const { return vectors + (index - origin) * stride; }
  double* bias_at(int64_t index) const { return bias + (index - origin); }
};

template <class A>
void add_scaled(A* sums, const A* values, A factor, int64_t width) {
  for (int64_t at = 0; at < width; at += kLanes<A>) {
    at::vec::fmadd(Vec<A>::loadu(values + at), Vec<A>(factor), Vec<A>::loadu(sums + at))
        .store(sums + at);
  }
}

// Where an axis's gradient goes. The matrix is dense.
template <class A>
struct Gradient {
  Matrix vectors;
  A* bias;
  A factor;
  bool accumulates = false;
  Margins<A>* margins = nullptr;  // the rows'

  Sums<A> take_sums(int64_t count, int64_t stride, Scratch& scratch) const {
    return {scratch.take_if<A>(vectors.data != nullptr, count * stride),
            scratch.take_if<double>(bias != nullptr, count), stride};
  }

  int64_t sums_bytes(int64_t count, int64_t stride) const {
    return (vectors.data != nullptr ? count * stride * sizeof(A) : 0) +
           (bias != nullptr ? count * sizeof(double) : 0);
  }
};

// Forms the plan's teams, and gives each its sums for the inner axis's gradient.
template <class Gemm, class A>
c10::SmallVector<Sums<A>, 4> take_team_sums(Plan<Gemm>& plan, const Gradient<A>& gradient,
                                            Scratch& scratch) {
  const int64_t count = plan.inner().held();
  plan.form_teams(gradient.sums_bytes(count, plan.stride));
  c10::SmallVector<Sums<A>, 4> teams(ceil_div(plan.workers, plan.team_size));
  for (Sums<A>& sums : teams) sums = gradient.take_sums(count, plan.stride, scratch);
  if (plan.team_size == 1) return teams;
  for_vector_ranges(count, plan.stride * std::ssize(teams), [&](Range range) {
    for (const Sums<A>& sums : teams) {
      if (sums.vectors != nullptr) std::fill(sums.vector(range.begin), sums.vector(range.end), 0);
      if (sums.bias != nullptr) std::fill(sums.bias_at(range.begin), sums.bias_at(range.end), 0);
    }
  });
  return teams;
}

// Adds up the parts, into the first, and writes the result.
template <class Gemm, class A>
void write_gradient(const Plan<Gemm>& plan, const Vectors<A>& vectors, c10::ArrayRef<Sums<A>> parts,
                    Range range, const Gradient<A>& out) {
  for (int64_t index = range.begin; out.bias != nullptr && index < range.end; ++index) {
    double sum = 0;
    for (const Sums<A>& part : parts) sum += *part.bias_at(index);
    out.bias[index] = out.accumulates ? out.bias[index] + sum : sum;
  }
  if (out.vectors.data == nullptr) return;
  const int64_t features = plan.problem.features;
  const int64_t width = plan.width;
  const Problem& problem = plan.problem;
  const bool normalized = problem.formula.cosine_scale != 0;
  const Vec<A> factor(out.factor);
  const Sums<A> total = parts[0];
  const Matrix matrix = out.vectors;
  dispatch_stored<A>(
      matrix.dtype, [=, &vectors, &problem]<class T>(T /*type*/) __attribute__((flatten)) {
        for (int64_t index = range.begin; index < range.end; ++index) {
          A* sums = total.vector(index);
          for (size_t part = 1; part < parts.size(); ++part) {
            add_scaled(sums, parts[part].vector(index), A(1), width);
          }
          const A* vector = normalized ? vectors.vector(index) : nullptr;
          Vec<A> projection(0);
          if (normalized) {  // which drops the radial part
            const A scale = *vectors.scale(index);
            const A radial = dot(vector, sums, width);
            if (!is_clamped(scale)) projection = Vec<A>(-radial * scale * scale);
            if (out.margins != nullptr) {
              const int64_t row = problem.source_row(index);
              out.margins[row].scale +=
                  scale_grad(problem.formula.margins<A>(problem.margins, row), radial);
            }
          }
          T* to = matrix.row<T>(index);
          for_each_step<kLanes<A>>(features, [&](int64_t at, int64_t lanes) {
            Vec<A> values = Vec<A>::loadu(sums + at);
            if (normalized) values = at::vec::fmadd(Vec<A>::loadu(vector + at), projection, values);
            values *= factor;
            store_narrowed(out.accumulates ? values + load_widened(to + at, lanes) : values,
                           to + at, lanes);
          });
        }
      });
}

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
