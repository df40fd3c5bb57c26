// Changes one field of a protobuf message or of a CBOR document.
#include "mutators.h"

#include <onnx/onnx_pb.h>

#include <array>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>

namespace propfan::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::json;

class Dice {
 public:
  explicit Dice(unsigned seed) : generator_(seed) {}

  std::size_t below(std::size_t count) { return generator_() % count; }
  template <class Items>
  auto& pick(Items& items) {
    return items[below(items.size())];
  }

  std::int64_t integer() {
    constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
    static constexpr std::array<std::int64_t, 10> edges = {
        33, 257, 1 << 16, (1LL << 31) - 1, 1LL << 31, 1LL << 32, 1LL << 62, most, -most - 1, -(1LL << 32)};
    return below(5) == 0 ? pick(edges) : static_cast<std::int64_t>(below(below(3) == 0 ? 30 : 8)) - 2;
  }

  float real() {
    static constexpr std::array<float, 7> edges = {0, -1, 0.5F, 1e-30F, 1e30F, INFINITY, NAN};
    return pick(edges);
  }

 private:
  std::mt19937 generator_;
};

struct Field {
  Message* message;
  const FieldDescriptor* descriptor;
  int index;  // -1 if it is not repeated
};

void list_fields(Message& message, std::vector<Field>& fields, std::vector<std::string>& texts) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> present;
  reflection.ListFields(message, &present);
  for (const FieldDescriptor* field : present) {
    const bool repeated = field->is_repeated();
    for (int i = repeated ? 0 : -1; i < (repeated ? std::min(reflection.FieldSize(message, field), 64) : 0); ++i) {
      fields.push_back({&message, field, i});
      if (field->type() == FieldDescriptor::TYPE_STRING) {
        texts.push_back(repeated ? reflection.GetRepeatedString(message, field, i)
                                 : reflection.GetString(message, field));
      } else if (field->type() == FieldDescriptor::TYPE_MESSAGE) {
        list_fields(repeated ? *reflection.MutableRepeatedMessage(&message, field, i)
                             : *reflection.MutableMessage(&message, field),
                    fields, texts);
      }
    }
  }
}

void change(const Field& field, std::vector<std::string>& texts, Dice& dice) {
  const auto [message, descriptor, index] = field;
  const auto& reflection = *message->GetReflection();
  const auto set = [&](auto single, auto repeated, auto added, auto value) {
    if (index < 0) return (reflection.*single)(message, descriptor, value);
    if (dice.below(4) == 0) return (reflection.*added)(message, descriptor, value);
    (reflection.*repeated)(message, descriptor, index, value);
  };
  using Reflection = google::protobuf::Reflection;
  const auto type = descriptor->cpp_type();
  if (dice.below(type == FieldDescriptor::CPPTYPE_MESSAGE ? 2 : 8) == 0) {
    if (index < 0) return reflection.ClearField(message, descriptor);
    reflection.SwapElements(message, descriptor, index, reflection.FieldSize(*message, descriptor) - 1);
    reflection.RemoveLast(message, descriptor);
  } else if (type == FieldDescriptor::CPPTYPE_INT64) {
    set(&Reflection::SetInt64, &Reflection::SetRepeatedInt64, &Reflection::AddInt64, dice.integer());
  } else if (type == FieldDescriptor::CPPTYPE_INT32) {
    set(&Reflection::SetInt32, &Reflection::SetRepeatedInt32, &Reflection::AddInt32, static_cast<int>(dice.integer()));
  } else if (type == FieldDescriptor::CPPTYPE_FLOAT) {
    set(&Reflection::SetFloat, &Reflection::SetRepeatedFloat, &Reflection::AddFloat, dice.real());
  } else if (type == FieldDescriptor::CPPTYPE_STRING && index >= 0) {
    reflection.SetRepeatedString(message, descriptor, index, dice.pick(texts));
  } else if (type == FieldDescriptor::CPPTYPE_STRING) {
    std::string value = reflection.GetString(*message, descriptor);
    if (const std::int64_t number = dice.integer(); descriptor->name() == "raw_data" && value.size() >= 8) {
      std::memcpy(&value[dice.below(value.size() / 8) * 8], &number, 8);
    } else {
      value = dice.pick(texts);
    }
    reflection.SetString(message, descriptor, value);
  } else if (type == FieldDescriptor::CPPTYPE_MESSAGE && index >= 0) {
    const Message& original = reflection.GetRepeatedMessage(*message, descriptor, index);
    reflection.AddMessage(message, descriptor)->CopyFrom(original);
  }
}

/// Leaves out what only labels things.
void list_items(Json& json, std::vector<Json*>& items) {
  items.push_back(&json);
  if (!json.is_structured()) return;
  for (const auto& [key, item] : json.items()) {
    if (key != "names" && key != "sources" && key != "dim_names" && key != "name") list_items(item, items);
  }
}

}  // namespace

std::optional<std::string> mutate_model(const std::string& bytes, unsigned seed) {
  ONNX_NAMESPACE::ModelProto model;
  if (!model.ParseFromString(bytes)) return std::nullopt;
  Dice dice(seed);
  std::vector<Field> fields;
  std::vector<std::string> texts = {""};
  list_fields(model, fields, texts);
  if (fields.empty()) return std::nullopt;
  // Most fields are names, and most changes to those only cut the graph.
  const Field* field = &dice.pick(fields);
  for (int tries = 0; tries < 3 && field->descriptor->cpp_type() >= FieldDescriptor::CPPTYPE_STRING; ++tries) {
    field = &dice.pick(fields);
  }
  change(*field, texts, dice);
  return model.SerializeAsString();
}

std::optional<std::string> mutate_description(const std::string& bytes, unsigned seed) {
  Json json;
  try {
    json = Json::from_cbor(bytes);
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  if (!json.is_object()) return std::nullopt;
  Dice dice(seed);
  std::vector<Json*> items;
  list_items(json, items);
  Json& item = *dice.pick(items);
  if (item.is_number_integer()) {
    item = dice.below(8) == 0 ? Json("s" + std::to_string(dice.below(3))) : Json(dice.integer());
  } else if (item.is_number_float()) {
    item = dice.real();
  } else if (item.is_array() && !item.empty() && dice.below(4) != 0) {
    const std::size_t index = dice.below(item.size());
    dice.below(2) == 0 ? item.erase(index) : item.push_back(Json(item[index]));
  } else {
    std::erase_if(items, [&](const Json* other) { return other->type() != item.type(); });
    item = Json(*dice.pick(items));
  }
  std::string result;
  Json::to_cbor(json, result);
  return result;
}

}  // namespace propfan::fuzz
