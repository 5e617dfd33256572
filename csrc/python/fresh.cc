// The tag of Note [Fresh tensors]. It is on the storage, so that views find it, and copies and
// pickles do not.
#include "csrc/python/calls.h"
#include "csrc/python/tracing.h"

namespace torch_xla_triton::python {
namespace {

constexpr char kTag[] = "_xla_empty_value";

py::object MakeTagging(py::object empty, py::type tensor_type, py::function is_wrapper,
                       py::function value_id) {
  auto body = [=, tag = Intern(kTag), is_xla = Intern("is_xla"), out = Intern("out"),
               storage = Intern("untyped_storage")](Arguments given) {
    py::object result = given.PassTo(empty);
    if (py::type::handle_of(result).is(tensor_type) && IsTrue(py::getattr(result, is_xla)) &&
        IsTrue(Call(is_wrapper, result)) &&
        !(given.names && py::handle(given.names).contains(out))) {
      py::setattr(CallMethod(result, storage), tag, Call(value_id, result));
    }
    return result;
  };
  return VariadicBuiltin("tagging", body);
}

py::object MakeIsFresh(py::function was_written, py::function is_base, py::function value_id,
                       py::function value_id_of_base) {
  auto body = [=, tag = Intern(kTag), storage = Intern("untyped_storage")](py::handle tensor) {
    py::object first_value = py::getattr(CallMethod(tensor, storage), tag, py::none());
    if (first_value.is_none() || IsTrue(Call(was_written, tensor))) return py::bool_(false);
    // torch_xla's own operations replace a value without marking its storage as written.
    py::object value = Call(IsTrue(Call(is_base, tensor)) ? value_id : value_id_of_base, tensor);
    return py::bool_(value.equal(first_value));
  };
  return Builtin<1>("is_fresh", body);
}

}  // namespace

void BindFresh(py::module_& module) {
  using namespace py::literals;
  module.def("make_tagging", MakeTagging, "empty"_a, "tensor_type"_a, "is_wrapper"_a, "value_id"_a);
  module.def("make_is_fresh", MakeIsFresh, "was_written"_a, "is_base"_a, "value_id"_a,
             "value_id_of_base"_a);
}

}  // namespace torch_xla_triton::python
