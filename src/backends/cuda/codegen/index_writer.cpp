// Dims as CUDA source.
#include "backends/cuda/codegen/index_writer.h"

#include <algorithm>
#include <numeric>

#include "core/dim_terms.h"

namespace propfan::cuda {

Dim IndexWriter::add_variable(std::string name, const Dim& count, bool early) {
  variables_.push_back({std::move(name), early});
  const int number = first_variable_ + static_cast<int>(variables_.size()) - 1;
  return DimAccess::bounded_symbol(number, std::max<std::int64_t>(count.upper(), 2) - 1);
}

Dim IndexWriter::variable(const std::string& expression, const Dim& count, bool early) {
  const std::string name = define("Index", expression, early);
  const auto known = std::ranges::find(variables_, name, &Variable::name);
  if (known == variables_.end()) return add_variable(name, count, early);
  return DimAccess::bounded_symbol(first_variable_ + static_cast<int>(known - variables_.begin()),
                                   std::max<std::int64_t>(count.upper(), 2) - 1);
}

Dim IndexWriter::open_loop(const std::string& first, const Dim& count, const std::string& step, int unroll) {
  const std::string name = text("i{}", names_++);
  const std::string end = index(count);
  line(text("#pragma unroll {}", unroll));
  open(text("for (Index {0} = {1}; {0} < {2}; {0} += {3})", name, first, end, step));
  return add_variable(name, count, false);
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

std::string IndexWriter::request(std::string_view type, const std::string& name, Parameter parameter) {
  const std::string declaration = text("{} {}", type, name);
  if (std::ranges::find(requests_, declaration, &Request::declaration) == requests_.end()) {
    requests_.push_back({declaration, parameter});
  }
  return name;
}

std::string IndexWriter::size_parameter(const Dim& dim, bool is_index) {
  const auto same = [&](const Request& other) { return other.size == dim && other.is_index == is_index; };
  const auto place = static_cast<std::size_t>(std::ranges::find_if(requests_, same) - requests_.begin());
  std::string name = text("n{}", place);
  if (place == requests_.size()) {
    requests_.push_back({text("{} {}", is_index ? "Index" : "int64", name), 0, dim, is_index});
  }
  return name;
}

std::string IndexWriter::number(const Dim& dim) {
  if (!dim.is_constant()) return size_parameter(dim, false);
  return text("int64({}ULL)", static_cast<std::uint64_t>(dim.constant()));
}

bool IndexWriter::has_variables(const Dim& dim) const {
  std::vector<int> symbols;
  dim.collect_symbols(symbols);
  return std::ranges::any_of(symbols, [&](int symbol) { return symbol >= first_variable_; });
}

bool IndexWriter::is_early(const Dim& dim) const {
  std::vector<int> symbols;
  dim.collect_symbols(symbols);
  return std::ranges::all_of(symbols, [&](int symbol) {
    return symbol < first_variable_ || variables_[static_cast<std::size_t>(symbol - first_variable_)].early;
  });
}

std::string IndexWriter::index(const Dim& dim) {
  if (dim.is_constant()) {
    const std::int64_t value = dim.constant();
    return value >= 0 && value < (1 << 30) ? std::to_string(value) : text("Index({})", number(dim));
  }
  if (!has_variables(dim)) return size_parameter(dim, true);
  if (dim.is_symbol()) return variables_[static_cast<std::size_t>(dim.symbol_number() - first_variable_)].name;
  const std::string key = to_string(dim);
  if (const std::string* known = recall(key)) return *known;
  const bool early = is_early(dim);
  std::string name = define("Index", dim.kind() == Dim::Kind::polynomial ? sum(dim) : atom(dim), early);
  remember(key, name, early);
  return name;
}

/// The host multiplies and adds what does not depend on the thread.
std::string IndexWriter::sum(const Dim& dim) {
  std::vector<std::pair<Dims, Dim>> groups;
  for (const Term& term : DimAccess::terms_of(dim)) {
    Dims varying;
    Dim weight = term.coefficient;
    for (const Dim& factor : term.factors) {
      if (has_variables(factor)) {
        varying.push_back(factor);
      } else {
        weight = weight * factor;
      }
    }
    const auto group = std::ranges::find(groups, varying, &std::pair<Dims, Dim>::first);
    if (group == groups.end()) {
      groups.emplace_back(varying, weight);
    } else {
      group->second = group->second + weight;
    }
  }
  std::string result;
  for (const auto& [varying, weight] : groups) {
    const bool negative = weight.upper() <= 0;
    const Dim magnitude = negative ? -weight : weight;
    std::vector<std::string> factors;
    for (const Dim& factor : varying) factors.push_back(index(factor));
    if (magnitude != 1 || factors.empty()) factors.push_back(index(magnitude));
    result += (negative ? " - " : result.empty() ? "" : " + ") + join(factors, " * ");
  }
  return result;
}

std::string IndexWriter::atom(const Dim& dim) {
  const Dims& operands = dim.operands();
  const std::string a = index(operands[0]);
  const std::string b = index(operands[1]);
  switch (dim.kind()) {
    case Dim::Kind::floor_div:
      if (operands[0].lower() >= 0 && operands[1].lower() >= 0) return text("Unsigned({}) / Unsigned({})", a, b);
      return text("floor_div<Index>({}, {})", a, b);
    case Dim::Kind::min:
      return text("scalar::min<Index>({}, {})", a, b);
    case Dim::Kind::max:
      return text("scalar::max<Index>({}, {})", a, b);
    case Dim::Kind::equal:
      return text("{} == {}", a, b);
    case Dim::Kind::less:
      return text("{} < {}", a, b);
    default:
      PROPFAN_ASSERT(dim.kind() == Dim::Kind::select);
      return text("{} ? {} : {}", a, b, index(operands[2]));
  }
}

std::string IndexWriter::source(std::string_view name, unsigned threads) const {
  std::vector<std::string> declarations = {"int backwards"};
  for (const Request& request : requests_) declarations.push_back(request.declaration);
  return text(
      "extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n  release_successor();\n{}"
      "  await_predecessor();\n{}}}\n",
      threads, name, join(declarations), early_, body_);
}

Dim quotient(const Dim& position, const Dim& size) {
  if (size.is_constant()) return floor_div(position, size);
  const std::int64_t common = size.known_divisor();
  // An empty axis has no valid position, so any quotient will do, as long as nothing is divided by zero.
  return floor_div(floor_div(position, common), max(floor_div(size, common), 1));
}

Dim is_below(const Dim& position, const Dim& bound) {
  const std::int64_t common = std::gcd(bound.known_divisor(), 16);
  Dim direct = less(position, bound);
  if (direct.is_constant()) return direct;
  // Only a divisor that takes the lane out of the position helps.
  for (std::int64_t divisor = common; divisor > 1; divisor /= 2) {
    const std::vector<Term> terms = DimAccess::terms_of(position);
    if (std::ranges::all_of(
            terms, [&](const Term& term) { return term.factors.empty() || term.coefficient % divisor == 0; })) {
      return less(floor_div(position, divisor), floor_div(bound, divisor));
    }
  }
  return direct;
}

Dims split_position(const Dim& position, const Dims& shape) {
  Dims result(shape.size());
  Dim rest = position;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (product(std::span(shape).first(axis)) == 1) {
      result[axis] = shape[axis] == 1 ? 0 : rest;
      break;
    }
    const Dim outer = quotient(rest, shape[axis]);
    result[axis] = rest - outer * shape[axis];
    rest = outer;
  }
  return result;
}

Dim join_position(const Dims& position, const Dims& strides) {
  Dim offset;
  for (std::size_t axis = 0; axis < position.size(); ++axis) offset = offset + position[axis] * strides[axis];
  return offset;
}

}  // namespace propfan::cuda
