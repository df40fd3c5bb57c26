// Turns graphs into CBOR and back. Operations, attributes and types go by name, so the schema stays when the IR moves.
#include "formats/engine_schema.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/hash.h"
#include "core/types.h"
#include "propfan/engine.h"

namespace propfan::formats {
namespace {

using Json = nlohmann::json;

/// A tensor up to this size is in the description, where it needs no padding.
constexpr std::size_t inline_bytes = 64;
constexpr std::array<std::string_view, 4> kind_names = {"tensor", "unranked", "sequence", "unknown"};

[[noreturn]] void malformed(std::string_view what) { fail(ErrorCode::invalid_engine, "{}", what); }

Json binary(const void* data, std::size_t size) {
  const auto* first = static_cast<const std::uint8_t*>(data);
  return Json::binary(std::vector<std::uint8_t>(first, first + size));
}

/// CBOR's text must be UTF-8, which a model's names need not be.
Json text_or_bytes(const std::string& text) {
  const bool ascii = std::ranges::all_of(text, [](char c) { return static_cast<unsigned char>(c) < 0x80; });
  return ascii ? Json(text) : binary(text.data(), text.size());
}

std::string read_text(const Json& json) {
  return json.is_binary() ? std::string(json.get_binary().begin(), json.get_binary().end()) : json.get<std::string>();
}

template <class Items, class Function>
Json write_list(const Items& items, Function function) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(function(item));
  return list;
}

template <class Function>
auto read_list(const Json& json, Function function) {
  std::vector<decltype(function(json))> items;
  for (const Json& item : json.get_ref<const Json::array_t&>()) items.push_back(function(item));
  return items;
}

/// A list that is left out when it is empty.
const Json& list_at(const Json& json, const char* key) {
  static const Json empty = Json::array();
  return json.contains(key) ? json.at(key) : empty;
}

Json write_dim(const Dim& dim) { return dim.is_constant() ? Json(dim.constant()) : Json(to_string(dim)); }

Json write_type(const ir::Type& type) {
  return {{"kind", kind_names.at(static_cast<std::size_t>(type.kind))},
          {"element", static_cast<int>(type.element)},
          {"shape", write_list(type.shape, write_dim)},
          {"optional", type.optional}};
}

Json write_expr(ir::Expr value) { return value ? Json::array({value->id, value.index}) : Json(); }

class Encoder {
 public:
  explicit Encoder(std::vector<Weight>& weights) : weights_(weights) {}

  Json graph(const ir::Graph& graph) {
    const auto port = [](const ir::Port& item) -> Json {
      return {{"name", text_or_bytes(item.name)},
              {"value", write_expr(item.value)},
              {"dim_names", write_list(item.dim_names, text_or_bytes)}};
    };
    const auto requirement = [](const ir::Requirement& item) -> Json {
      return {{"condition", write_dim(item.condition)},
              {"message", text_or_bytes(item.message)},
              {"arguments", write_list(item.arguments, write_dim)},
              {"source", text_or_bytes(item.source)}};
    };
    return {{"symbols", graph.symbol_count()},
            {"nodes", write_list(graph.nodes(), [&](const ir::Node* item) { return node(*item); })},
            {"inputs", write_list(graph.inputs(), port)},
            {"outputs", write_list(graph.outputs(), port)},
            {"requirements", write_list(graph.requirements(), requirement)}};
  }

 private:
  Json node(const ir::Node& node) {
    PROPFAN_ASSERT(node.op != ir::Op::View && node.op != ir::Op::Fused);
    Json json = {{"op", to_string(node.op)}, {"attributes", Json::object()}};
    for (const auto& [name, value] : node.attributes.items()) json["attributes"][name] = attribute(value);
    if (!node.inputs.empty()) json["inputs"] = write_list(node.inputs, write_expr);
    if (node.op == ir::Op::Input || ir::is_dynamic(node.op)) json["types"] = write_list(node.types, write_type);
    if (!node.graphs.empty()) {
      json["graphs"] = write_list(node.graphs, [&](const ir::GraphPtr& inner) { return graph(*inner); });
    }
    if (!node.sources.empty()) json["sources"] = write_list(node.sources, text_or_bytes);
    if (std::ranges::any_of(node.names, [](const std::string& name) { return !name.empty(); })) {
      json["names"] = write_list(node.names, text_or_bytes);
    }
    return json;
  }

  Json attribute(const ir::Attribute& value) {
    if (const auto* number = std::get_if<std::int64_t>(&value)) return {{"int", *number}};
    if (const auto* number = std::get_if<double>(&value)) return {{"real", *number}};
    if (const auto* text = std::get_if<std::string>(&value)) return {{"text", text_or_bytes(*text)}};
    if (const auto* numbers = std::get_if<ir::Ints>(&value)) return {{"ints", *numbers}};
    if (const auto* dims = std::get_if<Dims>(&value)) return {{"dims", write_list(*dims, write_dim)}};
    return {{"tensor", tensor(std::get<Tensor>(value))}};
  }

  Json tensor(const Tensor& tensor) {
    Json json = {{"element", static_cast<int>(tensor.type())}, {"shape", tensor.shape()}};
    if (tensor.type() == DataType::string) {
      json["strings"] = write_list(std::span(tensor.data<std::string>(), tensor.size()), text_or_bytes);
    } else if (tensor.bytes() <= inline_bytes) {
      json["data"] = binary(tensor.data(), tensor.bytes());
    } else {
      json["offset"] = store(tensor);
    }
    return json;
  }

  /// Equal content is stored once: the branches of an If often hold the same weights.
  std::size_t store(const Tensor& tensor) {
    const std::uint64_t start = hash_bytes({tensor.data<std::byte>(), std::min<std::size_t>(tensor.bytes(), 4096)});
    std::vector<std::size_t>& similar = by_content_[hash_combine(start, tensor.bytes())];
    for (const std::size_t index : similar) {
      const Tensor& other = weights_[index].tensor;
      if (other.bytes() == tensor.bytes() && std::memcmp(other.data(), tensor.data(), tensor.bytes()) == 0) {
        return weights_[index].offset;
      }
    }
    const std::size_t end = weights_.empty() ? 0 : weights_.back().offset + weights_.back().tensor.bytes();
    similar.push_back(weights_.size());
    weights_.push_back({(end + weight_alignment - 1) / weight_alignment * weight_alignment, tensor});
    return weights_.back().offset;
  }

  std::vector<Weight>& weights_;
  std::map<std::uint64_t, std::vector<std::size_t>> by_content_;
};

DataType read_element(const Json& json) {
  const auto number = json.get<std::int64_t>();
  if (number != 0 && !is_data_type(number)) malformed(text("it has the unknown element type {}", number));
  return static_cast<DataType>(number);
}

/// Reads one graph. Types are inferred again as the nodes are added, which also checks that their operands fit.
class Decoder {
 public:
  Decoder(const Json& json, const SharedBytes& weights) : json_(json), weights_(weights) {}

  ir::GraphPtr read() {
    graph_->reserve_symbols(json_.at("symbols").get<int>());
    // Before the nodes, whose shape rules state some of them again without their sources.
    for (const Json& item : json_.at("requirements")) {
      graph_->require({dim(item.at("condition")), read_text(item.at("message")), dims(item.at("arguments")),
                       read_text(item.at("source"))});
    }
    for (const Json& item : json_.at("nodes")) {
      ir::Node& added = node(item);
      added.sources = read_list(list_at(item, "sources"), read_text);
      added.names = read_list(list_at(item, "names"), read_text);
      added.names.resize(added.types.size());
      nodes_.push_back(&added);
    }
    for (const Json& item : json_.at("outputs")) {
      graph_->add_output(read_text(item.at("name")), expr(item.at("value")),
                         read_list(item.at("dim_names"), read_text));
    }
    return graph_;
  }

 private:
  ir::Node& node(const Json& json) {
    const auto name = json.at("op").get<std::string>();
    const std::optional<ir::Op> op = ir::find_op(name);
    if (!op || *op == ir::Op::View || *op == ir::Op::Fused) malformed(text("it has the unknown operation '{}'", name));
    std::vector<ir::Type> types = read_list(list_at(json, "types"), [&](const Json& item) { return type(item); });
    if (*op == ir::Op::Input) {
      const Json& port = json_.at("inputs").at(graph_->inputs().size());
      return *graph_->add_input(read_text(port.at("name")), types.at(0), read_list(port.at("dim_names"), read_text))
                  .node;
    }
    ir::Attributes attributes;
    for (const auto& [key, value] : json.at("attributes").get_ref<const Json::object_t&>()) {
      attributes.set(key, attribute(value));
    }
    if (*op == ir::Op::Attention && attributes.has("type")) malformed("it has an Attention that changes the type");
    ir::Exprs inputs = read_list(list_at(json, "inputs"), [&](const Json& item) { return expr(item); });
    if (!ir::is_dynamic(*op)) return graph_->add(*op, std::move(inputs), std::move(attributes));
    auto graphs = read_list(list_at(json, "graphs"), [&](const Json& item) { return Decoder(item, weights_).read(); });
    return graph_->add_typed(*op, std::move(inputs), std::move(attributes), std::move(types), std::move(graphs));
  }

  [[nodiscard]] ir::Expr expr(const Json& json) const {
    if (json.is_null()) return {};
    const auto id = json.at(0).get<std::size_t>();
    const auto index = json.at(1).get<std::size_t>();
    if (id >= nodes_.size() || index >= nodes_[id]->types.size()) malformed("a node reads a value that does not exist");
    return nodes_[id]->result(static_cast<int>(index));
  }

  [[nodiscard]] Dim dim(const Json& json) const {
    if (!json.is_string()) return json.get<std::int64_t>();
    Dim result = Dim::parse(json.get<std::string>());
    std::vector<int> symbols;
    result.collect_symbols(symbols);
    for (const int symbol : symbols) {
      if (symbol < 0 || symbol >= graph_->symbol_count()) malformed("a size uses a symbol that does not exist");
    }
    return result;
  }

  [[nodiscard]] Dims dims(const Json& json) const {
    return read_list(json, [&](const Json& item) { return dim(item); });
  }

  [[nodiscard]] ir::Type type(const Json& json) const {
    const auto* const kind = std::ranges::find(kind_names, json.at("kind").get<std::string>());
    if (kind == kind_names.end()) malformed("it has an unknown kind of value");
    return {read_element(json.at("element")), dims(json.at("shape")),
            static_cast<ir::Type::Kind>(kind - kind_names.begin()), json.at("optional").get<bool>()};
  }

  [[nodiscard]] ir::Attribute attribute(const Json& json) const {
    if (json.contains("int")) return json.at("int").get<std::int64_t>();
    if (json.contains("real")) return json.at("real").get<double>();
    if (json.contains("text")) return read_text(json.at("text"));
    if (json.contains("ints")) return json.at("ints").get<ir::Ints>();
    if (json.contains("dims")) return dims(json.at("dims"));
    return tensor(json.at("tensor"));
  }

  [[nodiscard]] Tensor tensor(const Json& json) const {
    const DataType element = read_element(json.at("element"));
    const auto shape = json.at("shape").get<Shape>();
    const auto count = static_cast<std::size_t>(element_count(shape));
    if (element == DataType::undefined) malformed("a constant has no element type");
    if (element == DataType::string) {
      std::vector<std::string> strings = read_list(json.at("strings"), read_text);
      if (strings.size() != count) malformed("a constant's shape and content differ in size");
      Tensor result(element, shape);
      std::ranges::move(strings, result.data<std::string>());
      return result;
    }
    if (json.contains("data")) {
      const Json::binary_t& data = json.at("data").get_binary();
      if (count > data.size() || count * size_of(element) != data.size()) {
        malformed("a constant's shape and content differ in size");
      }
      Tensor result(element, shape);
      std::ranges::copy(data, result.data<std::uint8_t>());
      return result;
    }
    const auto offset = json.at("offset").get<std::size_t>();
    const std::size_t size = weights_.bytes.size();
    if (offset % weight_alignment != 0 || offset > size || count > (size - offset) / size_of(element)) {
      malformed("a constant lies outside the weights");
    }
    return {element, shape,
            std::shared_ptr<void>(weights_.owner, const_cast<std::byte*>(weights_.bytes.data() + offset))};
  }

  const Json& json_;
  const SharedBytes& weights_;
  ir::GraphPtr graph_ = std::make_shared<ir::Graph>();
  std::vector<ir::Node*> nodes_;  // by their number in the file
};

template <class Function>
auto decode(std::span<const std::byte> bytes, Function function) {
  try {
    const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
    return function(Json::from_cbor(first, first + bytes.size()));
  } catch (const Json::exception& error) {
    malformed(error.what());
  } catch (const std::logic_error& error) {
    malformed(error.what());
  }
}

}  // namespace

std::vector<std::uint8_t> encode(const Durable& durable, std::vector<Weight>& weights) {
  const auto range = [](const ShapeRange& item) -> Json {
    return {{"min", item.min}, {"opt", item.opt}, {"max", item.max}};
  };
  const auto profile = [&](const std::vector<ShapeRange>& ranges) { return write_list(ranges, range); };
  const auto values = [&](const auto& item) { return Json::array({text_or_bytes(item.first), range(item.second)}); };
  const auto io = [](const auto& item) { return Json::array({text_or_bytes(item.first), to_string(item.second)}); };
  return Json::to_cbor({{"written_by", text_or_bytes(durable.built_by)},
                        {"precision", to_string(durable.precision)},
                        {"workspace_bytes", durable.workspace_bytes},
                        {"ranges", profile(durable.profiles.at(0))},
                        {"more_ranges", write_list(std::span(durable.profiles).subspan(1), profile)},
                        {"values", write_list(durable.values, values)},
                        {"io", write_list(durable.io, io)},
                        {"graph", Encoder(weights).graph(*durable.graph)}});
}

std::vector<std::uint8_t> encode(const Disposable& disposable) {
  Json entries = Json::array();
  for (const auto& [device, items] : disposable) {
    for (const auto& [key, value] : items) {
      entries.push_back(Json::array({text_or_bytes(device), text_or_bytes(key), binary(value.data(), value.size())}));
    }
  }
  return Json::to_cbor(entries);
}

Durable decode_durable(std::span<const std::byte> description, const SharedBytes& weights) {
  return decode(description, [&](const Json& json) {
    const auto range = [](const Json& item) {
      return ShapeRange{item.at("min").get<Shape>(), item.at("opt").get<Shape>(), item.at("max").get<Shape>()};
    };
    Durable durable = {Decoder(json.at("graph"), weights).read(),
                       parse_precision(json.at("precision").get<std::string>()),
                       json.at("workspace_bytes").get<std::size_t>()};
    durable.built_by = read_text(json.at("written_by"));
    durable.profiles.push_back(read_list(json.at("ranges"), range));
    for (const Json& item : list_at(json, "more_ranges")) durable.profiles.push_back(read_list(item, range));
    for (const Json& item : list_at(json, "values")) durable.values[read_text(item.at(0))] = range(item.at(1));
    for (const Json& item : list_at(json, "io"))
      durable.io[read_text(item.at(0))] = IoFormat::parse(read_text(item.at(1)));
    const std::vector<ir::Port>& inputs = durable.graph->inputs();
    const auto fits = [](const ShapeRange& item, const ir::Port& port) {
      const std::size_t rank = port.value.shape().size();
      return item.min.size() == rank && item.opt.size() == rank && item.max.size() == rank &&
             std::ranges::none_of(item.min, [](std::int64_t size) { return size < 0; });
    };
    for (const std::vector<ShapeRange>& ranges : durable.profiles) {
      if (!std::ranges::equal(ranges, inputs, fits)) malformed("its ranges do not fit its inputs");
    }
    return durable;
  });
}

Disposable decode_disposable(std::span<const std::byte> bytes) {
  return decode(bytes, [](const Json& json) {
    Disposable disposable;
    for (const Json& entry : json) disposable[read_text(entry.at(0))][read_text(entry.at(1))] = read_text(entry.at(2));
    return disposable;
  });
}

}  // namespace propfan::formats
