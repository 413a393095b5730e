// Interleaves a few arrays into one array of records, with a field from each, or the reverse.
#pragma once

#include "core/kernel.h"

namespace torch_ext::cpu::inline CPU_CAPABILITY {

constexpr int kMaxFields = 8;

// In each row, element i of field f is element i * (the number of fields) + f of `records`.
struct Interleaving {
  struct Rows {
    char* data;
    int64_t step;  // in bytes
  };

  int64_t rows, length;  // a row has `length` records
  Rows records;
  Rows fields[kMaxFields];  // deinterleaving skips those with null data
};

using InterleaveKernel = void (*)(const Interleaving&);

// There are kernels for 2, 3, 4 and 8 fields, unless rows are very short. Otherwise it is null.
InterleaveKernel find_interleave_kernel(bool deinterleaves, int64_t fields, int64_t length,
                                        int element_bytes);

}  // namespace torch_ext::cpu::inline CPU_CAPABILITY
