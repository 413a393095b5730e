// Threads share out the gradient's entries. A run of equal ids goes to the thread that has its
// first entry, so each row has one writer and its sum a fixed order.
#include <algorithm>

#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "optim/math.h"

namespace torch_ext {
namespace optim {
namespace {

// The hardware cannot foresee which row comes next. While one is updated, the row that lies this
// many bytes of work ahead is prefetched.
constexpr int64_t kBytesAhead = 2 << 10;

// Neighbouring columns, which fill a register.
template <class T>
struct VectorAt {
  using Value = cpu::Vec<Accumulator<T>>;
  int64_t column;

  TE_INLINE int64_t offset(const Rows& /*rows*/) const { return column; }
  TE_INLINE static Value load(const T* from) { return cpu::load_widened(from); }
  TE_INLINE static void store(const Value& value, T* to) { cpu::store_narrowed(value, to); }
};

template <class T>
struct ScalarAt {
  using Value = Accumulator<T>;
  int64_t column;

  TE_INLINE int64_t offset(const Rows& rows) const { return rows.offset(column); }
  TE_INLINE static Value load(const T* from) { return *from; }
  TE_INLINE static void store(Value value, T* to) { *to = value; }
};

template <class T, class Update>
__attribute__((noinline)) void step_entries(const StepRowsArgs& shared, Update rule, int64_t begin,
                                            int64_t end) {
  using A = Accumulator<T>;
  constexpr int kArrays = Update::kArrays;
  constexpr int64_t kStep = cpu::Vec<A>::size();
  const StepRowsArgs args = shared;  // a copy, which the stores cannot alias
  const Gradient& grad = args.grad;
  const int64_t columns = args.columns;
  const int64_t vectored = args.has_adjacent_columns() ? columns / kStep * kStep : 0;
  const int64_t distance = ceil_div(kBytesAhead, round_up(columns * sizeof(T), kCacheLine));

  const auto for_each_column = [&](const auto& body) TE_INLINE {
    for (int64_t column = 0; column < vectored; column += kStep) body(VectorAt<T>{column});
    for (int64_t column = vectored; column < columns; ++column) body(ScalarAt<T>{column});
  };

  while (begin < end && !grad.starts_run(begin)) ++begin;
  for (int64_t first = begin, last = 0; first < end; first = last) {
    last = grad.end_of_run(first);
    const int64_t id = grad.id(first);
    const int64_t entry_ahead = std::min(first + distance, grad.entries - 1);
    const int64_t id_ahead = grad.id(entry_ahead);
    const T* first_values = grad.row<T>(first);
    const T* values_ahead = grad.row<T>(entry_ahead);

    const auto gradient = [&](auto at) TE_INLINE {
      const int64_t offset = at.offset(grad.values);
      auto sum = at.load(first_values + offset);
      for (int64_t entry = first + 1; entry < last; ++entry) {
        sum = sum + at.load(grad.row<T>(entry) + offset);
      }
      return sum;
    };
    const auto update_row = [&](const auto& update) TE_INLINE {
      for_each_column([&]<class At>(At at) TE_INLINE {
        T* places[kArrays];
        typename At::Value values[kArrays];
        __builtin_prefetch(values_ahead + at.offset(grad.values));
        for (int array = 0; array < kArrays; ++array) {
          const Rows& rows = args.arrays[array];
          __builtin_prefetch(rows.row<T>(id_ahead) + at.offset(rows));
          places[array] = rows.row<T>(id) + at.offset(rows);
          values[array] = at.load(places[array]);
        }
        update.update(gradient(at), values);
        for (int array = 0; array < kArrays; ++array) at.store(values[array], places[array]);
      });
    };

    if constexpr (kIsRowwise<Update>) {
      const Rows& parameter = args.arrays[0];
      cpu::Vec<A> lanes(0);
      A squares = 0;
      for_each_column([&](auto at) TE_INLINE {
        const auto value = at.load(parameter.row<T>(id) + at.offset(parameter));
        if constexpr (std::is_same_v<decltype(at), ScalarAt<T>>) {
          squares += rule.square(gradient(at), value);
        } else {
          lanes = lanes + rule.square(gradient(at), value);
        }
      });
      if (vectored > 0) squares += at::vec::vec_reduce_all<A>(std::plus<>(), lanes);
      __builtin_prefetch(args.row_sums.row<A>(id_ahead));
      A& sum = *args.row_sums.row<A>(id);
      sum += squares / static_cast<A>(columns);
      update_row(rule.for_row(sum));
    } else {
      update_row(rule);
    }
  }
}

}  // namespace
}  // namespace optim

template <>
void cpu_kernel<kIsa>(const optim::StepRowsArgs& args) {
  optim::dispatch_rule(args, [&]<class T, class Update>(T, const Update& rule) {
    const int64_t row_bytes = round_up(args.columns * sizeof(T), kCacheLine);
    const int64_t work = args.grad.entries * row_bytes * (2 * Update::kArrays + 1);
    cpu::parallel_for(args.grad.entries, work, [&](int64_t begin, int64_t end) {
      optim::step_entries<T>(args, rule, begin, end);
    });
  });
}

}  // namespace torch_ext
