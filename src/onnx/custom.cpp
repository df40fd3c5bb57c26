// Registers custom operators, and carries an ONNX node's attributes through the graph to them.
#include "onnx/custom.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>

#include "core/files.h"
#include "onnx/model.h"

namespace propfan {
namespace onnx {
namespace {

// On a Custom node, each ONNX attribute has one of these before its name. A list that the graph has no kind of
// attribute for is stored as a tensor.
constexpr std::string_view kPlain = "attribute:";
constexpr std::string_view kList = "list:";

thread_local std::size_t lowered_count = 0;

struct Customs {
  std::mutex mutex;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<const CustomOperator>> by_name;
};

/// Never destroyed: its functions may belong to a library or an interpreter that is gone by then.
Customs& customs() {
  static auto* const all = new Customs;
  return *all;
}

template <class Action>
auto guarded(ErrorCode code, const char* what, Action action) {
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    fail(code, "{} failed: {}", what, error.what());
  }
}

void store_attribute(const AttributeDef& attribute, ir::Attributes& stored) {
  const std::string plain = text("{}{}", kPlain, attribute.name);
  const std::string list = text("{}{}", kList, attribute.name);
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (std::is_same_v<T, std::vector<double>>) {
          stored.set_tensor(list, make_tensor(DataType::float64, {std::ssize(value)}, value));
        } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
          const Tensor tensor(DataType::string, {std::ssize(value)});
          std::ranges::copy(value, tensor.data<std::string>());
          stored.set_tensor(list, tensor);
        } else if constexpr (std::is_constructible_v<OperatorAttribute, T>) {
          stored.set(plain, value);
        } else {
          unsupported("attribute '{}' is of a kind that a custom operator cannot take", attribute.name);
        }
      },
      attribute.value);
}

OperatorAttributes load_attributes(const ir::Attributes& stored) {
  OperatorAttributes attributes;
  for (const auto& [key, item] : stored.items()) {
    if (key.starts_with(kPlain)) {
      OperatorAttribute& attribute = attributes[key.substr(kPlain.size())];
      std::visit(
          [&]<class T>(const T& value) {
            if constexpr (!std::is_same_v<T, Dims>) attribute = value;
          },
          item);
    } else if (key.starts_with(kList)) {
      const Tensor& list = stored.tensor(key);
      OperatorAttribute& attribute = attributes[key.substr(kList.size())];
      if (list.type() == DataType::string) {
        attribute = std::vector<std::string>(list.data<std::string>(), list.data<std::string>() + list.size());
      } else {
        attribute = to_doubles(list);
      }
    }
  }
  return attributes;
}

std::vector<TensorType> apply_rule(const CustomOperator& custom, const std::vector<TensorType>& inputs,
                                   const OperatorAttributes& attributes, std::size_t count, ErrorCode code) {
  std::vector<TensorType> outputs = guarded(code, "its shape rule", [&] { return custom.shapes(inputs, attributes); });
  if (outputs.size() != count)
    fail(code, "the node has {} outputs, but its shape rule gives {}", count, outputs.size());
  for (const TensorType& output : outputs) {
    if (output.type == DataType::undefined || !is_data_type(static_cast<int>(output.type))) {
      fail(code, "its shape rule gives an output no element type");
    }
  }
  return outputs;
}

}  // namespace

std::shared_ptr<const CustomOperator> find_custom(const std::string& domain, const std::string& name) {
  const std::lock_guard lock(customs().mutex);
  const auto found = customs().by_name.find({domain, name});
  return found == customs().by_name.end() ? nullptr : found->second;
}

void refuse_missing_custom(const std::string& domain, const std::string& name) {
  unsupported("the engine needs the custom operator '{}' of domain '{}'; register it, or load its plugin (--plugin)",
              name, domain);
}

std::string registered_customs() {
  const std::scoped_lock lock(customs().mutex);
  std::string names;
  for (const auto& [key, custom] : customs().by_name)
    names += text("{} {} {}{}", key.first.size(), key.second.size(), key.first, key.second);
  return names;
}

std::size_t lowered_customs() { return lowered_count; }

Exprs lower_custom(Call& call, const CustomOperator& custom) {
  ++lowered_count;
  std::vector<TensorType> inputs;
  for (std::size_t i = 0; i < call.input_count(); ++i) {
    const TypeDef type = call.has_input(i) ? declare_type(call.input(i).type()) : TypeDef{};
    inputs.push_back({type.element, type.shape});
  }
  ir::Attributes attributes;
  attributes.set_text("domain", custom.domain).set_text("name", custom.name);
  for (const AttributeDef& attribute : call.node().attributes) store_attribute(attribute, attributes);
  std::vector<ir::Type> types;
  for (const TensorType& output :
       apply_rule(custom, inputs, load_attributes(attributes), call.output_count(), ErrorCode::invalid_model)) {
    types.push_back(
        make_type(call.graph(), {.kind = ir::Type::Kind::tensor, .element = output.type, .shape = output.shape}));
  }
  return call.graph().add_typed(ir::Op::Custom, call.values(), attributes, types).results();
}

BoundOperator::BoundOperator(const ir::Node& node, Device device)
    : attributes_(load_attributes(node.attributes)), output_count_(node.types.size()) {
  const std::string& domain = node.attributes.text("domain");
  const std::string& name = node.attributes.text("name");
  custom_ = find_custom(domain, name);
  if (!custom_) refuse_missing_custom(domain, name);
  on_gpu_ = device.kind == Device::Kind::cuda && custom_->cuda;
  if (!on_gpu_ && !custom_->cpu) {
    unsupported("the custom operator '{}' of domain '{}' has only a CUDA function, so it cannot run on {}", name,
                domain, to_string(device));
  }
}

std::vector<TensorType> BoundOperator::shapes(const std::vector<TensorType>& inputs) const {
  std::vector<TensorType> outputs = apply_rule(*custom_, inputs, attributes_, output_count_, ErrorCode::invalid_input);
  for (const TensorType& output : outputs) {
    if (std::ranges::any_of(output.shape, [](std::int64_t size) { return size < 0; })) {
      fail(ErrorCode::invalid_input, "its shape rule must give every size at run time, but gives {}",
           to_string(output.shape));
    }
  }
  return outputs;
}

void BoundOperator::run(std::vector<TensorView> inputs, std::vector<TensorView> outputs, Stream stream) const {
  const OperatorCall call{std::move(inputs), std::move(outputs), attributes_, stream};
  guarded(ErrorCode::invalid_input, "its function", [&] { (on_gpu_ ? custom_->cuda : custom_->cpu)(call); });
  // The host's kernels rely on 0 and 1.
  for (const TensorView& output : call.outputs) {
    if (on_gpu_ || output.type != DataType::boolean) continue;
    const std::span bytes(static_cast<std::uint8_t*>(output.data),
                          static_cast<std::size_t>(element_count(output.shape)));
    std::ranges::replace_if(bytes, [](std::uint8_t byte) { return byte > 1; }, 1);
  }
}

}  // namespace onnx

void register_operator(CustomOperator custom) {
  if (custom.name.empty() || !custom.shapes || !(custom.cpu || custom.cuda)) {
    fail(ErrorCode::invalid_argument, "a custom operator needs a name, a shape rule, and a CPU or a CUDA function");
  }
  if (custom.domain == "ai.onnx") custom.domain.clear();
  auto entry = std::make_shared<const CustomOperator>(std::move(custom));
  // The one that it replaces is released after the lock, since that runs the caller's destructors.
  const std::lock_guard lock(onnx::customs().mutex);
  onnx::customs().by_name[{entry->domain, entry->name}].swap(entry);
}

void load_plugin(const std::string& path) {
  report_file(FileUse::read, path);
  // A bare name means a file here, not one on the loader's search path.
  void* library = ::dlopen((path.find('/') == std::string::npos ? "./" + path : path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(ErrorCode::io, "cannot load the plugin '{}': {}", path, ::dlerror());
  auto* const entry = reinterpret_cast<void (*)()>(::dlsym(library, "propfan_register_operators"));
  if (entry == nullptr) {
    ::dlclose(library);
    fail(ErrorCode::invalid_argument, "'{}' is no plugin: it lacks `extern \"C\" void propfan_register_operators()`",
         path);
  }
  onnx::guarded(ErrorCode::invalid_argument, "the plugin's registration", entry);
}

}  // namespace propfan
