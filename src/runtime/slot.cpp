// Values while a program runs.
#include "runtime/slot.h"

#include <algorithm>

namespace propfan::runtime {
namespace {

using Kind = ir::Type::Kind;

bool element_fits(DataType actual, DataType stated) { return stated == DataType::undefined || actual == stated; }

std::string describe(const ir::Type& type, const std::vector<std::string>& dim_names) {
  const std::string element = type.element == DataType::undefined ? "" : text(" of {}", type.element);
  if (type.kind == Kind::sequence) return text("a sequence{}", element);
  if (type.kind == Kind::unranked) return text("a tensor{}", element);
  if (type.kind == Kind::unknown) return "a value";
  std::vector<std::string> sizes;
  for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
    const bool named = axis < dim_names.size() && !dim_names[axis].empty();
    sizes.push_back(type.shape[axis].is_constant() ? to_string(type.shape[axis]) : named ? dim_names[axis] : "?");
  }
  return text("{} of shape [{}]", type.element, join(sizes));
}

std::string describe(const Slot& value) {
  if (value.kind == Value::Kind::none) return "empty";
  if (value.kind == Value::Kind::tensor) return text("{} of shape {}", value.type, to_string(value.shape));
  std::vector<std::string> types;
  for (const Tensor& tensor : value.sequence) {
    if (std::ranges::count(types, to_string(tensor.type())) == 0) types.emplace_back(to_string(tensor.type()));
  }
  return types.empty() ? "an empty sequence" : text("a sequence of {}", join(types, " and "));
}

std::string first_difference(const Slot& value, const ir::Type& type) {
  if (value.kind != Value::Kind::tensor || type.kind != Kind::tensor) return "";
  if (value.type != type.element) return text(": convert it to {}", type.element);
  if (value.shape.size() != type.shape.size()) {
    const auto may_be = [](const Dim& dim, std::int64_t size) { return !dim.is_constant() || dim == size; };
    const bool lacks_batch = !type.shape.empty() && (!type.shape[0].is_constant() || type.shape[0] == 1) &&
                             std::ranges::equal(std::span(type.shape).subspan(1), value.shape, may_be);
    return text(": expected rank {}, got rank {}{}", type.shape.size(), value.shape.size(),
                lacks_batch ? "; the batch axis seems to be missing" : "");
  }
  for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
    if (type.shape[axis].is_constant() && type.shape[axis].constant() != value.shape[axis]) {
      return text(": expected size {} on axis {}, got {}", type.shape[axis].constant(), axis, value.shape[axis]);
    }
  }
  return "";
}

}  // namespace

std::size_t Slot::byte_count(DataType type, const Shape& shape) {
  constexpr std::size_t limit = std::size_t{1} << 56U;
  const auto count = static_cast<std::size_t>(element_count(shape));
  if (count > limit) fail(ErrorCode::out_of_memory, "a tensor of shape {} is larger than any memory", to_string(shape));
  return count * size_of(type);
}

void Slot::reset(DataType new_type, const Shape& new_shape) {
  release();
  kind = Value::Kind::tensor;
  type = new_type;
  shape = new_shape;
}

void Slot::assign(const Value& value) {
  if (value.kind() == Value::Kind::tensor) {
    const auto tensor = std::make_shared<Tensor>(value.tensor());
    reset(tensor->type(), tensor->shape());
    (tensor->device().kind == Device::Kind::cuda ? device : host) = std::shared_ptr<void>(tensor, tensor->data());
    return;
  }
  reset(DataType::undefined, {});
  kind = value.kind();
  if (kind == Value::Kind::sequence) sequence = Sequence(value.sequence());
}

void Slot::release() {
  host.reset();
  device.reset();
  sequence.clear();
  fresh = false;
}

void evaluate_into(Shape& shape, const Dims& dims, SymbolValues symbols) {
  shape.resize(dims.size());
  for (std::size_t axis = 0; axis < dims.size(); ++axis) shape[axis] = dims[axis].evaluate(symbols);
}

bool fits(const Slot& value, const ir::Type& type, SymbolValues symbols) {
  if (type.kind == Kind::unknown) return true;
  if (value.kind == Value::Kind::none) return type.optional;
  if (type.kind == Kind::sequence) {
    return value.kind == Value::Kind::sequence &&
           (type.element == DataType::undefined || value.sequence.holds_only(type.element));
  }
  if (value.kind != Value::Kind::tensor || !element_fits(value.type, type.element)) return false;
  return type.kind == Kind::unranked ||
         std::ranges::equal(value.shape, type.shape,
                            [&](std::int64_t size, const Dim& dim) { return size == dim.evaluate(symbols); });
}

std::string explain_misfit(const Slot& value, const ir::Type& type, const std::vector<std::string>& dim_names) {
  return text("must be {}, but it is {}{}", describe(type, dim_names), describe(value), first_difference(value, type));
}

}  // namespace propfan::runtime
