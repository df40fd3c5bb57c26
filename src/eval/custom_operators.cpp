// Registers custom operators, and calls their functions.
#include "eval/custom_operators.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>

#include "core/files.h"
#include "core/guard.h"
#include "core/types.h"

namespace propfan {
namespace eval {
namespace {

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

}  // namespace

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

std::shared_ptr<const CustomOperator> find_custom(const std::string& domain, const std::string& name) {
  const std::lock_guard lock(customs().mutex);
  const auto found = customs().by_name.find({domain, name});
  return found == customs().by_name.end() ? nullptr : found->second;
}

void refuse_missing_custom(const std::string& domain, const std::string& name) {
  fail(ErrorCode::unsupported,
       "the engine needs the custom operator '{}' of domain '{}'; register it, or load its plugin (--plugin)", name,
       domain);
}

std::string registered_customs() {
  const std::scoped_lock lock(customs().mutex);
  std::string names;
  for (const auto& [key, custom] : customs().by_name)
    names += text("{} {} {}{}", key.first.size(), key.second.size(), key.first, key.second);
  return names;
}

BoundOperator::BoundOperator(const ir::Node& node, Device device)
    : attributes_(load_attributes(node.attributes)), output_count_(node.types.size()) {
  const std::string& domain = node.attributes.text("domain");
  const std::string& name = node.attributes.text("name");
  custom_ = find_custom(domain, name);
  if (!custom_) refuse_missing_custom(domain, name);
  on_gpu_ = device.kind == Device::Kind::cuda && custom_->cuda;
  if (!on_gpu_ && !custom_->cpu) {
    fail(ErrorCode::unsupported,
         "the custom operator '{}' of domain '{}' has only a CUDA function, so it cannot run on {}", name, domain,
         to_string(device));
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

}  // namespace eval

void register_operator(CustomOperator custom) try {
  if (custom.name.empty() || !custom.shapes || !(custom.cpu || custom.cuda)) {
    fail(ErrorCode::invalid_argument, "a custom operator needs a name, a shape rule, and a CPU or a CUDA function");
  }
  if (custom.domain == "ai.onnx") custom.domain.clear();
  auto entry = std::make_shared<const CustomOperator>(std::move(custom));
  // The one that it replaces is released after the lock, since that runs the caller's destructors.
  const std::lock_guard lock(eval::customs().mutex);
  eval::customs().by_name[{entry->domain, entry->name}].swap(entry);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

void load_plugin(const std::string& path) try {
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
  eval::guarded(ErrorCode::invalid_argument, "the plugin's registration", entry);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

}  // namespace propfan
