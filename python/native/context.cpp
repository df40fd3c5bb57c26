// Binds Context. Every call that runs or compiles a model releases the GIL.
#include "calibration.h"
#include "watch.h"

namespace propfan::python {
namespace {

template <class Function>
auto without_gil(Function function) {
  const WithoutGil released;
  return function();
}

Bindings to_bindings(const nb::dict& tensors) {
  Bindings bindings;
  for (const auto [name, tensor] : tensors) bindings.emplace(to_text(name), nb::cast<const Borrowed&>(tensor).view);
  return bindings;
}

// A sequence can pass from an input to an output untouched, so it must not hold the caller's memory.
Tensor host_copy(nb::handle borrowed) {
  const TensorView& view = nb::cast<const Borrowed&>(borrowed).view;
  if (view.device.kind != Device::Kind::cuda) return Tensor::copy_of(view);
  if (!view.is_contiguous()) {
    throw Error(ErrorCode::invalid_input, "a model with sequences or optionals needs its GPU inputs to be contiguous");
  }
  const std::shared_ptr<void> unowned(std::shared_ptr<void>(), view.data);
  return Tensor(view.type, view.shape, unowned, view.device).to(Device::cpu());
}

Value to_value(nb::handle value) {
  if (value.is_none()) return {};
  if (!nb::isinstance<nb::list>(value)) return host_copy(value);
  std::vector<Tensor> sequence;
  for (const nb::handle tensor : value) sequence.push_back(host_copy(tensor));
  return sequence;
}

nb::object to_object(const Tensor& tensor) { return nb::cast(tensor); }
nb::object to_object(const Shape& shape) { return to_python(shape); }

nb::object to_object(const Value& value) {
  if (value.kind() == Value::Kind::none) return nb::none();
  if (value.kind() == Value::Kind::tensor) return nb::cast(value.tensor());
  nb::list sequence;
  for (const Tensor& tensor : value.sequence()) sequence.append(tensor);
  return sequence;
}

template <class T>
nb::dict to_dict(const Named<T>& items) {
  nb::dict result;
  for (const auto& [name, item] : items) result[to_python(name)] = to_object(item);
  return result;
}

nb::dict run(Context& context, const nb::dict& inputs, const nb::tuple& stop) {
  const Bindings bindings = to_bindings(inputs);
  return to_dict(Watch(context, stop).over([&] { return context.run(bindings); }));
}

nb::dict run_values(Context& context, const nb::dict& inputs, const nb::tuple& stop) {
  const std::map<std::string, Value> values = to_values(inputs);
  return to_dict(Watch(context, stop).over([&] { return context.run_values(values); }));
}

void enqueue(Context& context, const nb::dict& inputs, const nb::dict& outputs, std::uintptr_t stream,
             const nb::tuple& stop) {
  const Bindings input_views = to_bindings(inputs);
  const Bindings output_views = to_bindings(outputs);
  Watch(context, stop).over([&] {
    context.enqueue(input_views, output_views, Stream{reinterpret_cast<void*>(stream)});
  });
}

nb::list time(Context& context, const nb::dict& inputs, int runs, int warmups) {
  const Bindings bindings = to_bindings(inputs);
  nb::list result;
  for (const double time : Watch(context).over([&] { return context.time(bindings, runs, warmups); }))
    result.append(time);
  return result;
}

nb::list profile(Context& context, const nb::dict& inputs, int runs) {
  const Bindings bindings = to_bindings(inputs);
  nb::list result;
  for (const LayerTime& time : Watch(context).over([&] { return context.profile(bindings, runs); })) {
    result.append(
        nb::make_tuple(describe(time.layer), time.milliseconds, time.calls, time.layer.bytes, time.layer.operations));
  }
  return result;
}

void bind(Context& context, nb::handle name, const Borrowed& tensor) {
  const std::string input = to_text(name);
  without_gil([&] { context.bind(input, tensor.view); });
}

void carry(Context& context, nb::handle from, nb::handle to) {
  const std::string output = to_text(from);
  const std::string input = to_text(to);
  without_gil([&] { context.carry(output, input); });
}

nb::list carry_cache(Context& context) {
  nb::list names;
  for (const std::string& name : without_gil([&] { return context.carry_cache(); })) names.append(to_python(name));
  return names;
}

Context clone(Context& context, nb::handle device) {
  const std::string name = to_text(device);
  return without_gil([&] { return context.clone(name.empty() ? std::nullopt : std::optional(Device::parse(name))); });
}

void set_scratch(Context& context, std::uintptr_t address, std::size_t bytes) {
  without_gil([&] { context.set_scratch(reinterpret_cast<void*>(address), bytes); });
}

}  // namespace

std::map<std::string, Value> to_values(const nb::dict& inputs) {
  std::map<std::string, Value> values;
  for (const auto [name, value] : inputs) values.emplace(to_text(name), to_value(value));
  return values;
}

void bind_context(nb::module_& module) {
  nb::class_<Context>(module, "Context")
      .def("run", run)
      .def("run_values", run_values)
      .def("enqueue", enqueue)
      .def("wait", [](Context& self) { return to_dict(without_gil([&] { return self.wait(); })); })
      .def("time", time)
      .def("profile", profile)
      .def("bind", bind)
      .def("carry", carry)
      .def("carry_cache", carry_cache)
      .def("reset", [](Context& self) { self.reset(); })
      .def("clone", clone)
      .def("set_scratch", set_scratch)
      .def("release_memory", [](Context& self) { without_gil([&] { self.release_memory(); }); })
      .def("seed", [](Context& self, std::uint64_t seed) { self.seed(seed); });
}

}  // namespace propfan::python
