// Indices as CUDA source. Each operation that is written here is also a step of the proof.
#include "backends/cuda/codegen/index_writer.h"

#include <algorithm>

namespace propfan::cuda {

using Step = RangeProof::Step;

Parameter Request::at(SymbolValues symbols) const {
  if (!size) return parameter;
  const std::int64_t value = size->evaluate(symbols);
  return is_divisor ? Parameter::divisor(value) : value;
}

Index IndexWriter::variable(const std::string& expression, const Dim& count, bool early) {
  return atoms_.variable(define("Index", expression, early), count, early);
}

Index IndexWriter::return_unless_below(const Index& position, const Dim& count) {
  const std::string name = index(position);
  line(text("if ({} >= {}) return;", name, index(count)), position.is_early());
  return variable(name, count, position.is_early());
}

Index IndexWriter::clamp(const Index& position, const Dim& count) {
  const std::string name = index(position);
  return variable(text("scalar::min<Index>({}, {})", name, index(count - 1)), count, position.is_early());
}

Index IndexWriter::open_loop(const Index& first, const Dim& count, std::int64_t step, int unroll) {
  const std::string name = text("i{}", names_++);
  const std::string start = index(first);
  const std::string end = index(count);
  proof_.add(count + step);  // the counter passes the end
  line(text("#pragma unroll {}", unroll));
  open(text("for (Index {0} = {1}; {0} < {2}; {0} += {3})", name, start, end, step));
  return atoms_.variable(name, count, false);
}

void IndexWriter::open(const std::string& head) {
  line(head + " {");
  scopes_.emplace_back();
}

void IndexWriter::close() {
  scopes_.pop_back();
  line("}");
}

void IndexWriter::line(const std::string& statement, bool early) {
  (early ? early_ : body_) += std::string(early ? 2 : 2 * scopes_.size(), ' ') + statement + '\n';
}

const std::string* IndexWriter::recall(const std::string& key) const {
  for (const auto& scope : scopes_) {
    if (const auto found = scope.find(key); found != scope.end()) return &found->second;
  }
  return nullptr;
}

void IndexWriter::remember(const std::string& key, const std::string& name, bool early) {
  (early ? scopes_.front() : scopes_.back())[key] = name;
}

std::string IndexWriter::define(std::string_view type, const std::string& expression, bool early) {
  const std::string key = text("{} {} {}", early, type, expression);
  if (const std::string* known = recall(key)) return *known;
  std::string name = text("t{}", names_++);
  line(text("const {} {} = {};", type, name, expression), early);
  remember(key, name, early);
  return name;
}

std::string IndexWriter::declare(std::string_view type, const std::string& initial) {
  std::string name = text("a{}", names_++);
  line(text("{} {} = {};", type, name, initial));
  return name;
}

bool IndexWriter::add_request(const std::string& declaration, Parameter parameter) {
  if (std::ranges::find(requests_, declaration, &Request::declaration) != requests_.end()) return false;
  requests_.push_back({declaration, parameter});
  return true;
}

std::string IndexWriter::request(std::string_view type, const std::string& name, Parameter parameter) {
  add_request(text("{} {}", type, name), parameter);
  return name;
}

std::string IndexWriter::request_pointer(std::string_view type, const std::string& name, Parameter parameter) {
  if (add_request(text("Late<{}> late_{}", type, name), parameter)) {
    pointers_ += text("  auto* const {0} = late_{0}.after(waited);\n", name);
  }
  return name;
}

std::string IndexWriter::request_input(const ir::Node& node, std::size_t input, std::string_view type) {
  std::string name = text("in{}", input);
  if (!node.inputs[input].is(ir::Op::Constant)) {
    return request_pointer(text("const {}", type), name, Parameter::input(input));
  }
  if (add_request(text("InputOf<true, {}> constant_{}", type, name), Parameter::input(input))) {
    line(text("auto* const {0} = constant_{0}.early();", name), true);
  }
  return name;
}

std::string IndexWriter::size_parameter(std::string_view type, const Dim& dim) {
  const auto same = [&](const Request& other) { return other.size == dim && other.declaration.starts_with(type); };
  const auto place = static_cast<std::size_t>(std::ranges::find_if(requests_, same) - requests_.begin());
  std::string name = text("n{}", place);
  if (place == requests_.size()) requests_.push_back({text("{} {}", type, name), 0, dim, type == "Divisor"});
  return name;
}

std::string IndexWriter::number(const Dim& dim) {
  if (!dim.is_constant()) return size_parameter("int64", dim);
  return text("int64({}ULL)", static_cast<std::uint64_t>(dim.constant()));
}

/// The host computes what does not depend on the thread.
IndexWriter::Computed IndexWriter::uniform(const Dim& dim) {
  const RangeProof::Value range = proof_.add(dim);
  if (!dim.is_constant()) return {size_parameter("Index", dim), range};
  const bool is_plain = dim.constant() > -(1 << 30) && dim.constant() < (1 << 30);
  return {is_plain ? std::to_string(dim.constant()) : text("Index({})", number(dim)), range};
}

IndexWriter::Computed IndexWriter::keep(const std::string& key, const Computed& expression, bool early) {
  const std::string name = define("Index", expression.name, early);
  remember(key, name, early);
  ranges_[name] = expression.range;
  return {name, expression.range};
}

IndexWriter::Computed IndexWriter::computed(const Index& position) {
  if (position.terms().empty()) return uniform(position.offset());
  const std::string key = position.key();
  if (const std::string* known = recall(key)) return {*known, ranges_.at(*known)};
  const Index::Atom& first = *position.terms()[0].atom;
  return keep(key, position == Index(first) ? atom(first) : sum(position), position.is_early());
}

IndexWriter::Computed IndexWriter::sum(const Index& position) {
  Computed total{"", proof_.add(0)};
  const auto add = [&](bool negative, const Computed& part) {
    total.name += (negative ? " - " : total.name.empty() ? "" : " + ") + part.name;
    total.range = proof_.add(negative ? Step::difference : Step::sum, total.range, part.range);
  };
  for (const Index::Term& term : position.terms()) {
    Computed part = computed(Index(*term.atom));
    if (const Dim magnitude = term.sign < 0 ? -term.weight : term.weight; magnitude != 1) {
      const Computed weight = uniform(magnitude);
      part = {text("{} * {}", part.name, weight.name), proof_.add(Step::product, part.range, weight.range)};
    }
    add(term.sign < 0, part);
  }
  const Dim& offset = position.offset();
  if (offset != 0) add(offset.upper() <= 0, uniform(offset.upper() <= 0 ? -offset : offset));
  return total;
}

/// `digit` is the one that it is computed for.
IndexWriter::Computed IndexWriter::quotient(const Computed& dividend, const Dim& divisor, const Index::Atom& digit) {
  // Nothing is divided by the size of an empty axis.
  const Computed by = uniform(max(divisor, 1));
  const RangeProof::Value range = proof_.add(Step::quotient, dividend.range, by.range);
  if (!digit.of.is_never_negative()) return {text("floor_div<Index>({}, {})", dividend.name, by.name), range};
  if (divisor.is_constant()) return {text("Unsigned({}) / Unsigned({})", dividend.name, by.name), range};
  return {text("quotient<Index>({}, {}, {})", dividend.name, by.name, size_parameter("Divisor", divisor)), range};
}

IndexWriter::Computed IndexWriter::atom(const Index::Atom& atom) {
  if (!atom.count) return quotient(computed(atom.of), atom.unit, atom);
  const RangeProof::Value range = proof_.add(Step::below, proof_.add(*atom.count));
  if (!atom.variable.empty()) return {atom.variable, range};
  // The next digit needs the same quotient, so a position costs one division for each axis.
  const Computed all = computed(Atoms::digit(atom.of, atom.unit, std::nullopt));
  const std::string key = Atoms::digit(atom.of, atom.unit * *atom.count, std::nullopt).key();
  const std::string* const known = recall(key);
  const Computed above = known != nullptr ? Computed{*known, ranges_.at(*known)}
                                          : keep(key, quotient(all, *atom.count, atom), atom.is_early);
  const Computed count = uniform(max(*atom.count, 1));
  proof_.add(Step::product, above.range, count.range);
  return {text("{} - {} * {}", all.name, above.name, count.name), range};
}

std::string IndexWriter::holds(const Condition& condition) {
  if (condition.always_holds()) return "1";
  std::vector<std::string> comparisons;
  for (const Index& negative : condition.negatives) {
    const Index varying = negative - negative.offset();
    const bool falls = !varying.terms().empty() && varying.terms()[0].sign < 0;
    const std::string left = index(falls ? varying * -1 : varying);
    const std::string right = index(falls ? negative.offset() : -negative.offset());
    comparisons.push_back(text("({} {} {})", left, falls ? '>' : '<', right));
  }
  return define("bool", join(comparisons, " & "), condition.is_early());
}

std::string IndexWriter::inline_source(std::string_view name, std::string_view parameters) const {
  std::string declarations;
  for (const Request& request : requests_) declarations += ", " + request.declaration;
  std::string statements;
  for (const char letter :
       text("\n{}{}  const auto {} = [&]({}) {{\n{}  }}", early_, pointers_, name, parameters, body_)) {
    statements += letter == '\n' ? " \\\n" : std::string(1, letter);
  }
  return text("#define GENERATED_PARAMETERS {}\n#define GENERATED_FUNCTION{}\n", declarations, statements);
}

std::string IndexWriter::source(std::string_view name, unsigned threads) const {
  std::vector<std::string> declarations = {"int backwards"};
  for (const Request& request : requests_) declarations.push_back(request.declaration);
  return text(
      "extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n  release_successor();\n{}"
      "  const Waited waited = await_predecessor();\n{}{}}}\n",
      threads, name, join(declarations), early_, pointers_, body_);
}

}  // namespace propfan::cuda
