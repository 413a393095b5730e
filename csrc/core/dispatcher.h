#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_ext {

// A handle on one of our ops, typed by the function that implements it. Keep it in a static.
template <class Function>
c10::TypedOperatorHandle<Function> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Function>();
}

}  // namespace torch_ext
