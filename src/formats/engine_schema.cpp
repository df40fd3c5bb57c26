// Turns graphs into CBOR and back. Operations, attributes and types go by name, so the schema stays when the IR moves.
#include "formats/engine_schema.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_map>

#include "core/dim_text.h"
#include "core/hash.h"
#include "core/limits.h"
#include "core/types.h"
#include "formats/cbor.h"
#include "formats/stored_graph.h"

namespace propfan::formats {
namespace {

using cbor::Encoded;
using cbor::Item;

/// A tensor up to this size is in the description, where it needs no padding.
constexpr std::size_t inline_bytes = 64;
/// Each graph adds the four levels graph, nodes, node and graphs.
constexpr std::size_t deepest_item = 4 * limits::nesting + 16;
constexpr std::array<std::string_view, 4> kind_names = {"tensor", "unranked", "sequence", "unknown"};

[[noreturn]] void malformed(std::string_view what) { fail(ErrorCode::invalid_engine, "{}", what); }

template <class Function>
auto read_list(std::span<const Item> items, Function function) {
  std::vector<decltype(function(items[0]))> results;
  results.reserve(items.size());
  for (const Item& item : items) results.push_back(function(item));
  return results;
}

/// A list that may be left out when it is empty.
std::span<const Item> list_at(const Item& map, std::string_view key) {
  const Item* const list = map.find(key);
  return list != nullptr ? list->items() : std::span<const Item>();
}

std::string read_text(const Item& item) { return std::string(item.name()); }
std::vector<std::string> read_texts(std::span<const Item> items) { return read_list(items, read_text); }
Shape read_integers(const Item& list) { return read_list(list.items(), std::mem_fn(&Item::integer)); }

Encoded write_texts(std::span<const std::string> texts) { return cbor::array(texts, cbor::name); }
Encoded write_integers(const Shape& numbers) { return cbor::array(numbers, cbor::integer); }
Encoded write_element(DataType type) { return cbor::integer(static_cast<int>(type)); }

Encoded write_dim(const Dim& dim, DimWriter& sizes) {
  return dim.is_constant() ? cbor::integer(dim.constant()) : cbor::name(sizes.write(dim));
}

Encoded write_dims(const Dims& dims, DimWriter& sizes) {
  return cbor::array(dims, [&](const Dim& dim) { return write_dim(dim, sizes); });
}

Encoded write_type(const ir::Type& type, DimWriter& sizes) {
  return cbor::map({{"kind", cbor::name(kind_names.at(static_cast<std::size_t>(type.kind)))},
                    {"element", write_element(type.element)},
                    {"shape", write_dims(type.shape, sizes)},
                    {"optional", cbor::boolean(type.optional)}});
}

Encoded write_expr(ir::Expr value) { return value ? write_integers({value->id, value.index}) : cbor::null(); }

Encoded write_port(const ir::Port& port) {
  return cbor::map(
      {{"name", cbor::name(port.name)}, {"value", write_expr(port.value)}, {"dim_names", write_texts(port.dim_names)}});
}

Encoded write_requirement(const ir::Requirement& requirement, DimWriter& sizes) {
  return cbor::map({{"condition", write_dim(requirement.condition, sizes)},
                    {"message", cbor::name(requirement.message)},
                    {"arguments", write_dims(requirement.arguments, sizes)},
                    {"source", cbor::name(requirement.source)}});
}

Encoded write_range(const ShapeRange& range) {
  return cbor::map(
      {{"min", write_integers(range.min)}, {"opt", write_integers(range.opt)}, {"max", write_integers(range.max)}});
}

ShapeRange read_range(const Item& item) {
  return {read_integers(item.at("min")), read_integers(item.at("opt")), read_integers(item.at("max"))};
}

class Encoder {
 public:
  explicit Encoder(std::vector<Weight>& weights) : weights_(weights) {}

  Encoded graph(const ir::Graph& graph) {
    DimWriter sizes;
    const auto requirement = [&](const ir::Requirement& item) { return write_requirement(item, sizes); };
    cbor::Fields fields = {
        {"symbols", cbor::integer(graph.symbol_count())},
        {"nodes", cbor::array(graph.nodes(), [&](const ir::Node* item) { return node(*item, sizes); })},
        {"inputs", cbor::array(graph.inputs(), write_port)},
        {"outputs", cbor::array(graph.outputs(), write_port)},
        {"requirements", cbor::array(graph.requirements(), requirement)}};
    if (!sizes.definitions().empty()) fields.emplace_back("sizes", write_texts(sizes.definitions()));
    return cbor::map(fields);
  }

  Encoded tensor(const Tensor& tensor) {
    cbor::Fields fields = {{"element", write_element(tensor.type())}, {"shape", write_integers(tensor.shape())}};
    if (tensor.type() == DataType::string) {
      fields.emplace_back("strings", write_texts(std::span(tensor.data<std::string>(), tensor.size())));
    } else if (tensor.bytes() <= inline_bytes) {
      fields.emplace_back("data", cbor::bytes({tensor.data<char>(), tensor.bytes()}));
    } else {
      fields.emplace_back("offset", cbor::count(store(tensor)));
    }
    return cbor::map(fields);
  }

 private:
  Encoded node(const ir::Node& node, DimWriter& sizes) {
    PROPFAN_ASSERT(!ir::is_device_only(node.op));
    cbor::Fields attributes;
    for (const auto& [name, value] : node.attributes.items())
      attributes.emplace_back(name, cbor::map({attribute(value, sizes)}));
    cbor::Fields fields = {{"op", cbor::name(to_string(node.op))}, {"attributes", cbor::map(attributes)}};
    if (!node.inputs.empty()) fields.emplace_back("inputs", cbor::array(node.inputs, write_expr));
    if (node.op == ir::Op::Input || ir::is_dynamic(node.op)) {
      fields.emplace_back("types",
                          cbor::array(node.types, [&](const ir::Type& type) { return write_type(type, sizes); }));
    }
    if (!node.graphs.empty()) {
      fields.emplace_back("graphs", cbor::array(node.graphs, [&](const ir::GraphPtr& inner) { return graph(*inner); }));
    }
    if (!node.sources.empty()) fields.emplace_back("sources", write_texts(node.sources));
    if (std::ranges::any_of(node.names, [](const std::string& name) { return !name.empty(); })) {
      fields.emplace_back("names", write_texts(node.names));
    }
    return cbor::map(fields);
  }

  cbor::Fields::value_type attribute(const ir::Attribute& value, DimWriter& sizes) {
    if (const auto* number = std::get_if<std::int64_t>(&value)) return {"int", cbor::integer(*number)};
    if (const auto* number = std::get_if<double>(&value)) return {"real", cbor::real(*number)};
    if (const auto* text = std::get_if<std::string>(&value)) return {"text", cbor::name(*text)};
    if (const auto* numbers = std::get_if<ir::Ints>(&value)) return {"ints", write_integers(*numbers)};
    if (const auto* dims = std::get_if<Dims>(&value)) return {"dims", write_dims(*dims, sizes)};
    return {"tensor", tensor(std::get<Tensor>(value))};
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

DataType read_element(const Item& item) {
  const std::int64_t number = item.integer();
  if (number != 0 && !is_data_type(number)) malformed(text("it has the unknown element type {}", number));
  return static_cast<DataType>(number);
}

Tensor read_tensor(const Item& item, const SharedBytes& weights) {
  const DataType element = read_element(item.at("element"));
  const Shape shape = read_integers(item.at("shape"));
  const auto count = static_cast<std::size_t>(element_count(shape));
  if (element == DataType::undefined) malformed("a constant has no element type");
  if (element == DataType::string) {
    std::vector<std::string> strings = read_texts(item.at("strings").items());
    if (strings.size() != count) malformed("a constant's shape and content differ in size");
    Tensor result(element, shape);
    std::ranges::move(strings, result.data<std::string>());
    return result;
  }
  if (const Item* inlined = item.find("data")) {
    const std::string_view data = inlined->name();
    if (count > data.size() || count * size_of(element) != data.size()) {
      malformed("a constant's shape and content differ in size");
    }
    Tensor result(element, shape);
    std::ranges::copy(data, result.data<char>());
    return result;
  }
  const std::size_t offset = item.at("offset").count();
  const std::size_t size = weights.bytes.size();
  if (offset % weight_alignment != 0 || offset >= size || count > (size - offset) / size_of(element)) {
    malformed("a constant lies outside the weights");
  }
  return {element, shape, std::shared_ptr<void>(weights.owner, const_cast<std::byte*>(weights.bytes.data() + offset))};
}

/// Reads one graph. Types are inferred again as the nodes are added, which also checks that their operands fit.
class Decoder {
 public:
  Decoder(const Item& stored, const SharedBytes& weights, std::size_t& symbols_left)
      : stored_(stored), weights_(weights), symbols_left_(symbols_left) {}

  ir::GraphPtr read() {
    const std::size_t symbols = stored_.at("symbols").count();
    if (symbols > symbols_left_) malformed(text("its sizes have over {} symbols", limits::symbols));
    symbols_left_ -= symbols;
    graph_->reserve_symbols(static_cast<int>(symbols));
    kinds_.resize(symbols, Dim::Kind::constant);
    for (const Item& item : list_at(stored_, "sizes")) reader_.define(item.name());
    // Before the nodes, whose shape rules state some of them again without their sources.
    for (const Item& item : stored_.at("requirements").items()) {
      graph_->require({dim(item.at("condition")), read_text(item.at("message")), dims(item.at("arguments")),
                       read_text(item.at("source"))});
    }
    for (const Item& item : stored_.at("nodes").items()) {
      ir::Node& added = node(item);
      added.sources = read_texts(list_at(item, "sources"));
      added.names = read_texts(list_at(item, "names"));
      added.names.resize(added.types.size());
      nodes_.push_back(&added);
    }
    for (const Item& item : stored_.at("outputs").items()) {
      const ir::Expr value = expr(item.at("value"));
      if (!value) malformed("an output has no value");
      graph_->add_output(read_text(item.at("name")), value, read_texts(item.at("dim_names").items()));
    }
    if (stored_.at("inputs").items().size() != graph_->inputs().size()) malformed("an input has no node");
    check_stored_graph(*graph_);
    return graph_;
  }

 private:
  ir::Node& node(const Item& stored) {
    const std::string_view name = stored.at("op").name();
    const std::optional<ir::Op> op = ir::find_op(name);
    if (!op || ir::is_device_only(*op)) malformed(text("it has the unknown operation '{}'", name));
    std::vector<ir::Type> types = read_list(list_at(stored, "types"), [&](const Item& item) { return type(item); });
    if (*op == ir::Op::Input) {
      if (types.size() != 1) malformed("an input must have one type");
      const Item& port = stored_.at("inputs").at(graph_->inputs().size());
      return *graph_->add_input(read_text(port.at("name")), types[0], read_texts(port.at("dim_names").items())).node;
    }
    ir::Attributes attributes;
    for (auto fields = stored.at("attributes").fields(); !fields.empty(); fields = fields.subspan(2)) {
      attributes.set(fields[0].name(), attribute(fields[1]));
    }
    if (*op == ir::Op::Attention && attributes.has("type")) malformed("it has an Attention that changes the type");
    ir::Exprs inputs = read_list(list_at(stored, "inputs"), [&](const Item& item) { return expr(item); });
    if (!ir::is_dynamic(*op)) return graph_->add(*op, std::move(inputs), std::move(attributes));
    auto graphs = read_list(list_at(stored, "graphs"),
                            [&](const Item& item) { return Decoder(item, weights_, symbols_left_).read(); });
    return graph_->add_typed(*op, std::move(inputs), std::move(attributes), std::move(types), std::move(graphs));
  }

  [[nodiscard]] ir::Expr expr(const Item& item) const {
    if (item.is_null()) return {};
    const std::size_t id = item.at(0).count();
    const std::size_t index = item.at(1).count();
    if (id >= nodes_.size() || index >= nodes_[id]->types.size()) malformed("a node reads a value that does not exist");
    return nodes_[id]->result(static_cast<int>(index));
  }

  Dim dim(const Item& item) {
    if (!item.is_name()) return item.integer();
    if (const auto known = sizes_.find(item.name()); known != sizes_.end()) return known->second;
    const Dim result = reader_.read(item.name());
    for (const Dim& symbol : reader_.take_symbols()) note_symbol(symbol);
    return sizes_[item.name()] = result;
  }

  void note_symbol(const Dim& symbol) {
    if (symbol.symbol_number() >= graph_->symbol_count()) malformed("a size uses a symbol that does not exist");
    Dim::Kind& kind = kinds_[symbol.symbol_number()];
    if (kind != Dim::Kind::constant && kind != symbol.kind()) malformed("a symbol is both with and without a sign");
    kind = symbol.kind();
  }

  Dims dims(const Item& list) {
    return read_list(list.items(), [&](const Item& item) { return dim(item); });
  }

  ir::Type type(const Item& item) {
    const auto* const kind = std::ranges::find(kind_names, item.at("kind").name());
    if (kind == kind_names.end()) malformed("it has an unknown kind of value");
    return {read_element(item.at("element")), dims(item.at("shape")),
            static_cast<ir::Type::Kind>(kind - kind_names.begin()), item.at("optional").boolean()};
  }

  ir::Attribute attribute(const Item& item) {
    if (const Item* value = item.find("int")) return value->integer();
    if (const Item* value = item.find("real")) return value->real();
    if (const Item* value = item.find("text")) return read_text(*value);
    if (const Item* value = item.find("ints")) return read_integers(*value);
    if (const Item* value = item.find("dims")) return dims(*value);
    return read_tensor(item.at("tensor"), weights_);
  }

  const Item& stored_;
  const SharedBytes& weights_;
  std::size_t& symbols_left_;
  ir::GraphPtr graph_ = std::make_shared<ir::Graph>();
  DimReader reader_;
  std::unordered_map<std::string_view, Dim> sizes_;
  std::vector<Dim::Kind> kinds_;  // by symbol; `constant` until it is used
  std::vector<ir::Node*> nodes_;  // by their number in the file
};

bool fits(const ShapeRange& range, const ir::Port& port) {
  return range.min.size() == port.value.shape().size() &&
         std::ranges::none_of(range.min, [](std::int64_t size) { return size < 0; }) &&
         std::ranges::equal(range.min, range.opt, std::less_equal()) &&
         std::ranges::equal(range.opt, range.max, std::less_equal());
}

}  // namespace

std::string encode(const Durable& durable, std::vector<Weight>& weights) {
  const auto profile = [](const std::vector<ShapeRange>& ranges) { return cbor::array(ranges, write_range); };
  const auto values = [](const auto& item) { return cbor::array({cbor::name(item.first), write_range(item.second)}); };
  const auto io = [](const auto& item) {
    return cbor::array({cbor::name(item.first), cbor::name(to_string(item.second))});
  };
  Encoder encoder(weights);
  const auto with_default = [&](const auto& item) {
    return cbor::array({cbor::name(item.first), encoder.tensor(item.second)});
  };
  return cbor::map({{"written_by", cbor::name(durable.built_by)},
                    {"precision", cbor::name(to_string(durable.precision))},
                    {"workspace_bytes", cbor::count(durable.workspace_bytes)},
                    {"ranges", profile(durable.profiles.at(0))},
                    {"more_ranges", cbor::array(std::span(durable.profiles).subspan(1), profile)},
                    {"values", cbor::array(durable.values, values)},
                    {"io", cbor::array(durable.io, io)},
                    {"model_halves", cbor::array(durable.model_halves, cbor::name)},
                    {"defaults", cbor::array(durable.defaults.values, with_default)},
                    {"built_in", cbor::array(durable.defaults.built_in, cbor::name)},
                    {"graph", encoder.graph(*durable.graph)}})
      .bytes;
}

std::string encode(const Disposable& disposable) {
  std::vector<Encoded> entries;
  for (const auto& [device, items] : disposable) {
    for (const auto& [key, value] : items) {
      entries.push_back(cbor::array({cbor::name(device), cbor::name(key), cbor::bytes(value)}));
    }
  }
  return cbor::array(entries).bytes;
}

Durable decode_durable(std::span<const std::byte> description, const SharedBytes& weights) {
  const Item stored = Item::parse(description, deepest_item);
  std::size_t symbols_left = limits::symbols;
  Durable durable = {Decoder(stored.at("graph"), weights, symbols_left).read(),
                     parse_precision(stored.at("precision").name()), stored.at("workspace_bytes").count()};
  for (const ir::Port& port : durable.graph->inputs()) {
    const auto is_plain = [](const Dim& size) { return size.is_constant() || size.kind() == Dim::Kind::size; };
    if (!std::ranges::all_of(port.value.shape(), is_plain)) malformed("an input's size is a formula");
  }
  durable.built_by = read_text(stored.at("written_by"));
  durable.profiles.push_back(read_list(stored.at("ranges").items(), read_range));
  for (const Item& item : list_at(stored, "more_ranges"))
    durable.profiles.push_back(read_list(item.items(), read_range));
  for (const Item& item : list_at(stored, "values")) durable.values[read_text(item.at(0))] = read_range(item.at(1));
  for (const Item& item : list_at(stored, "io")) durable.io[read_text(item.at(0))] = IoFormat::parse(item.at(1).name());
  for (const Item& item : list_at(stored, "model_halves")) durable.model_halves.insert(read_text(item));
  for (const Item& item : list_at(stored, "built_in")) durable.defaults.built_in.insert(read_text(item));
  for (const Item& item : list_at(stored, "defaults")) {
    durable.defaults.values[read_text(item.at(0))] = read_tensor(item.at(1), weights);
  }
  for (const std::vector<ShapeRange>& ranges : durable.profiles) {
    if (!std::ranges::equal(ranges, durable.graph->inputs(), fits)) malformed("its ranges do not fit its inputs");
  }
  return durable;
}

Disposable decode_disposable(std::span<const std::byte> bytes) {
  const Item entries = Item::parse(bytes, 2);
  Disposable disposable;
  for (const Item& entry : entries.items()) {
    disposable[read_text(entry.at(0))][read_text(entry.at(1))] = entry.at(2).name();
  }
  return disposable;
}

}  // namespace propfan::formats
