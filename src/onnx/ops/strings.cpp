// Operators on text. They all run on the host.
#include <algorithm>

#include "core/limits.h"
#include "eval/host_ops.h"
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

Tensor to_tensor(const std::vector<std::string>& strings) {
  Tensor tensor(DataType::string, {std::ssize(strings)});
  std::ranges::copy(strings, tensor.data<std::string>());
  return tensor;
}

Expr string_concat(Call& call) {
  const Dims shape = broadcast_shapes(call.graph(), call.input(0).shape(), call.input(1).shape());
  const Exprs parts{broadcast_to(call.input(0), shape), broadcast_to(call.input(1), shape)};
  return on_host(call, "string_concat", parts, {parts[0].type()})[0];
}

Exprs string_split(Call& call) {
  const Expr x = call.input(0);
  ir::Attributes attributes;
  attributes.set_text("delimiter", call.text("delimiter", "")).set_int("most", call.integer("maxsplit", -1));
  const ir::Type parts{DataType::string, joined(x.shape(), {call.graph().new_symbol()})};
  return on_host(call, "string_split", {x}, {parts, {DataType::int64, x.shape()}}, attributes);
}

Expr string_normalizer(Call& call) {
  const Expr x = call.input(0);
  const Dims leading(x.rank() == 2 ? 1 : 0, 1);
  const Expr words = with_shape(call, x, joined(leading, {x.dim(-1)}), "X");
  call.ignore("locale");
  ir::Attributes attributes;
  attributes.set_text("case", call.choice("case_change_action", {"NONE", "LOWER", "UPPER"}))
      .set_int("case_sensitive", call.integer("is_case_sensitive", 0))
      .set_tensor("stop_words", to_tensor(call.texts("stopwords")));
  const ir::Type type{DataType::string, joined(leading, {call.graph().new_symbol()})};
  return on_host(call, "string_normalize", {words}, {type}, attributes)[0];
}

Expr regex_full_match(Call& call) {
  const Expr x = call.input(0);
  const std::string pattern = call.text("pattern", "");
  eval::check_pattern(pattern);
  return on_host(call, "string_match", {x}, {{DataType::boolean, x.shape()}},
                 ir::Attributes().set_text("pattern", pattern))[0];
}

/// The length of each n-gram in a pool of `size` tokens, whose 1-grams, 2-grams and so on begin at `starts`.
Ints gram_lengths(Ints starts, std::int64_t size) {
  Ints lengths;
  starts.push_back(size);
  if (starts[0] != 0 || !std::ranges::is_sorted(starts)) invalid("ngram_counts must rise from 0 to at most {}", size);
  for (std::int64_t length = 1; length < std::ssize(starts); ++length) {
    const std::int64_t tokens = starts[length] - starts[length - 1];
    if (tokens % length != 0) invalid("the pool has {} tokens for its {}-grams", tokens, length);
    lengths.insert(lengths.end(), tokens / length, length);
  }
  return lengths;
}

Expr tf_idf_vectorizer(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = call.input(0);
  if (x.rank() != 1 && x.rank() != 2) invalid("the input has rank {}; expected 1 or 2", x.rank());
  const Ints numbers = call.ints("pool_int64s", {});
  const Tensor strings = to_tensor(call.texts("pool_strings"));
  const Tensor pool =
      x.element() == DataType::string ? strings : make_integers(DataType::int64, {std::ssize(numbers)}, numbers);
  const Ints lengths = gram_lengths(call.ints("ngram_counts"), pool.size());
  const Ints columns = call.ints("ngram_indexes");
  if (columns.empty() || columns.size() != lengths.size() || std::ranges::min(columns) < 0) {
    invalid("ngram_indexes must give a column for each of the pool's {} n-grams", lengths.size());
  }
  if (std::ranges::max(columns) >= limits::axis_size) unsupported("ngram_indexes names a column beyond 2^48");
  ir::Attributes attributes;
  attributes.set_ints("lengths", lengths)
      .set_ints("columns", columns)
      .set_int("shortest", positive_integer(call, "min_gram_length"))
      .set_int("longest", positive_integer(call, "max_gram_length"))
      .set_int("most_skipped", call.integer("max_skip_count"));
  const std::int64_t width = std::ranges::max(columns) + 1;
  const Exprs tokens{cast(x, DataType::string), cast(constant(graph, pool), DataType::string)};
  const ir::Type type{DataType::float32, joined(dims_between(x, 0, x.rank() - 1), {width})};
  Expr counts = on_host(call, "count_grams", tokens, {type}, attributes)[0];

  const std::string mode = call.choice("mode", {"TF", "IDF", "TFIDF"});
  const std::vector<double> weights = call.reals("weights");
  if (mode == "IDF") counts = map(Scalar::min, counts, 1);
  if (mode == "TF" || weights.empty()) return counts;
  if (weights.size() != columns.size()) invalid("there are {} weights for {} n-grams", weights.size(), columns.size());
  std::vector<double> by_column(width);
  for (std::size_t gram = 0; gram < columns.size(); ++gram) by_column[columns[gram]] = weights[gram];
  return counts * constant(graph, make_tensor(DataType::float32, {width}, by_column));
}

const Family family("Strings", [](Registry& registry) {
  registry.add("RegexFullMatch", 20, regex_full_match).note = runs_on_host;
  registry.add("StringConcat", 20, string_concat).note = runs_on_host;
  registry.add("StringNormalizer", 10, string_normalizer).note = "runs on the host; case follows no locale";
  registry.add("StringSplit", 20, string_split).note = runs_on_host;
  registry.add("TfIdfVectorizer", 9, tf_idf_vectorizer).note = runs_on_host;
});

}  // namespace
}  // namespace propfan::onnx
