// Binds the questions about a model's operators, and the ways to add one.
#include <memory>
#include <span>

#include "callback.h"

namespace propfan::python {
namespace {

nb::tuple examine(nb::handle source, bool partition, nb::handle external_data_dir) {
  const CapabilityOptions options{partition, to_text(external_data_dir)};
  const bool is_path = nb::isinstance<nb::str>(source);
  const std::string text = to_text(source);
  Capability report;
  {
    const WithoutGil released;
    report = is_path ? capability(text, options) : capability(std::as_bytes(std::span(text)), options);
  }
  nb::list problems;
  for (const Problem& problem : report.problems) {
    nb::list stack;
    for (const std::string& frame : problem.stack) stack.append(to_python(frame));
    problems.append(nb::make_tuple(to_python(problem.node), to_python(problem.op_type), to_python(problem.reason),
                                   nb::tuple(stack), problem.index));
  }
  nb::list pieces;
  for (const Piece& piece : report.pieces) {
    pieces.append(nb::make_tuple(piece.supported, piece.first_node, piece.last_node,
                                 nb::bytes(piece.model.data(), piece.model.size())));
  }
  return nb::make_tuple(problems, pieces);
}

struct AttributeToPython {
  nb::object operator()(const std::string& text) const { return to_python(text); }
  nb::object operator()(const auto& number_or_tensor) const { return nb::cast(number_or_tensor, nb::rv_policy::copy); }
  template <class T>
  nb::object operator()(const std::vector<T>& items) const {
    nb::list list;
    for (const T& item : items) list.append((*this)(item));
    return list;
  }
};

nb::dict describe(const OperatorAttributes& attributes) {
  nb::dict result;
  for (const auto& [name, value] : attributes) result[to_python(name)] = std::visit(AttributeToPython{}, value);
  return result;
}

// Tensors that do not own their memory; None for an input that is left out.
nb::list describe(const std::vector<TensorView>& views) {
  nb::list tensors;
  for (const TensorView& view : views) {
    const std::shared_ptr<void> unowned(std::shared_ptr<void>(), view.data);
    tensors.append(view.type == DataType::undefined ? nb::none()
                                                    : nb::cast(Tensor(view.type, view.shape, unowned, view.device)));
  }
  return tensors;
}

void add_operator(nb::handle domain, nb::handle name, nb::handle shapes, nb::handle cpu, nb::handle cuda) {
  CustomOperator custom{to_text(domain), to_text(name)};
  custom.shapes = [rule = Callback(shapes)](const std::vector<TensorType>& inputs, const OperatorAttributes& given) {
    return rule.with([&](nb::handle function) {
      nb::list types;
      for (const auto& [type, shape] : inputs) types.append(nb::make_tuple(static_cast<int>(type), to_python(shape)));
      std::vector<TensorType> outputs;
      for (const nb::handle output : function(types, describe(given))) {
        outputs.push_back({static_cast<DataType>(nb::cast<int>(output[0])), to_shape(output[1])});
      }
      return outputs;
    });
  };
  const auto runner = [](nb::handle given) -> std::function<void(const OperatorCall&)> {
    if (given.is_none()) return {};
    return [callback = Callback(given)](const OperatorCall& call) {
      const SafePoint safe;
      callback.with([&](nb::handle function) {
        function(describe(call.inputs), describe(call.outputs), describe(call.attributes),
                 reinterpret_cast<std::uintptr_t>(call.stream.handle));
      });
    };
  };
  custom.cpu = runner(cpu);
  custom.cuda = runner(cuda);
  register_operator(std::move(custom));
}

}  // namespace

void bind_operators(nb::module_& module) {
  module.def("capability", examine);
  module.def("register_operator", add_operator, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("load_plugin", [](nb::handle path) { load_plugin(to_text(path)); });
}

}  // namespace propfan::python
