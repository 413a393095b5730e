// A short way from Python to the dispatcher: torch.ops costs more than a small kernel does.
//
// It takes only calls that give every argument by position, with exactly the schema's type. Others,
// such as tensor subclasses and mistakes, go to torch.ops and are treated as they would be there.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/python_variable.h>

#include <utility>

namespace torch_ext {
namespace {

namespace py = pybind11;

struct Parameter {
  c10::TypeKind kind;
  bool optional;
};

struct Op {
  c10::OperatorHandle handle;
  std::vector<Parameter> parameters;
  py::object general;  // the same op in torch.ops
};

bool push(const Parameter& parameter, PyObject* value, torch::jit::Stack& stack) {
  using Kind = c10::TypeKind;
  const Kind kind = parameter.kind;
  if (kind == Kind::TensorType && THPVariable_CheckExact(value)) {
    stack.emplace_back(THPVariable_Unpack(value));
  } else if (parameter.optional && value == Py_None) {
    stack.emplace_back();
  } else if (kind == Kind::BoolType && PyBool_Check(value)) {
    stack.emplace_back(value == Py_True);
  } else if (kind == Kind::FloatType && PyFloat_CheckExact(value)) {
    stack.emplace_back(PyFloat_AS_DOUBLE(value));
  } else if (kind == Kind::IntType && PyLong_CheckExact(value)) {
    int overflow = 0;
    stack.emplace_back(int64_t{PyLong_AsLongLongAndOverflow(value, &overflow)});
    return overflow == 0;
  } else if (kind == Kind::StringType && PyUnicode_CheckExact(value)) {
    stack.emplace_back(py::handle(value).cast<std::string>());
  } else {
    return false;
  }
  return true;
}

py::object wrap(c10::IValue& tensor) {
  PyObject* object = THPVariable_Wrap(std::move(tensor).toTensor());
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

PyObject* call(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& op = *static_cast<const Op*>(PyCapsule_GetPointer(capsule, nullptr));
  torch::jit::Stack stack;
  stack.reserve(count + 1);
  bool plain =
      std::cmp_equal(count, op.parameters.size()) && !at::impl::torch_function_mode_enabled();
  for (Py_ssize_t index = 0; plain && index < count; ++index) {
    plain = push(op.parameters[index], arguments[index], stack);
  }
  if (!plain) return PyObject_Vectorcall(op.general.ptr(), arguments, count, nullptr);
  {
    const py::gil_scoped_release other_threads_run;
    op.handle.callBoxed(stack);
  }
  if (stack.size() == 1) return wrap(stack[0]).release().ptr();
  return py::make_tuple(wrap(stack[0]), wrap(stack[1])).release().ptr();
  END_HANDLE_TH_ERRORS
}

// For an op that returns one tensor or two.
py::object bind(const std::string& name, const py::object& general) {
  auto op = std::make_unique<Op>(
      Op{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), ""), {}, general});
  TORCH_INTERNAL_ASSERT(op->handle.schema().returns().size() <= 2);
  for (const c10::Argument& argument : op->handle.schema().arguments()) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    const c10::TypePtr type = optional ? optional->getElementType() : argument.type();
    op->parameters.push_back({type->kind(), optional != nullptr});
  }
  const py::capsule capsule(op.release(), [](void* owned) { delete static_cast<Op*>(owned); });
  // Not through pybind11, which would match the arguments a second time.
  const auto untyped = reinterpret_cast<void (*)()>(call);
  static PyMethodDef method{"direct_call", reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, capsule.ptr()));
}

}  // namespace
}  // namespace torch_ext

PYBIND11_MODULE(direct_call, module) {
  module.def("bind", torch_ext::bind);
}
