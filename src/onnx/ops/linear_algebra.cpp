// Einsum as a chain of matrix products, and determinants.
#include <algorithm>
#include <map>

#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

/// One for each axis: a letter, or for the axes under an ellipsis -n, …, -1.
using Labels = Ints;

struct Operand {
  Expr value;
  Labels labels;
};

bool contains(const Labels& labels, std::int64_t label) { return std::ranges::count(labels, label) > 0; }

std::int64_t axis_of(const Labels& labels, std::int64_t label) {
  return std::ranges::find(labels, label) - labels.begin();
}

Labels operator+(Labels first, const Labels& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Labels parse_labels(std::string_view term, std::int64_t ellipsis_rank) {
  Labels labels;
  const std::size_t ellipsis = term.find("...");
  for (std::size_t index = 0; index < term.size(); ++index) {
    const char letter = term[index];
    if (index == ellipsis) {
      labels = labels + axis_range(-ellipsis_rank, 0);
      index += 2;
    } else if ((letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z')) {
      labels.push_back(letter);
    } else {
      invalid("the term '{}' of the equation may hold only letters and one ellipsis", term);
    }
  }
  return labels;
}

std::vector<Operand> parse_operands(const Call& call, std::string_view terms) {
  if (std::ranges::count(terms, ',') + 1 != static_cast<std::int64_t>(call.input_count())) {
    invalid("the equation '{}' does not have a term for each of the {} inputs", terms, call.input_count());
  }
  std::vector<Operand> operands;
  for (const Expr input : call.inputs()) {
    const std::string_view term = terms.substr(0, terms.find(','));
    terms.remove_prefix(std::min(terms.size(), term.size() + 1));
    operands.push_back({input, parse_labels(term, std::max<std::int64_t>(input.rank() + 3 - std::ssize(term), 0))});
    if (std::ssize(operands.back().labels) != input.rank()) {
      invalid("the term '{}' does not fit an input of rank {}", term, input.rank());
    }
  }
  return operands;
}

Expr arranged(const Operand& operand, const Labels& order) {
  Ints permutation;
  for (const std::int64_t label : order) permutation.push_back(axis_of(operand.labels, label));
  return transpose(operand.value, permutation);
}

/// Takes the diagonal wherever a label repeats.
Operand without_repeats(Operand operand) {
  auto& [x, labels] = operand;
  for (std::int64_t second = std::ssize(labels) - 1; second > 0; --second) {
    const std::int64_t first = axis_of(labels, labels[second]);
    if (first == second) continue;
    Dims shape = x.shape();
    const Dim size = shape[first];
    shape.erase(shape.begin() + second);
    shape[first] = size * size;
    const Expr diagonal = iota(x.graph(), size) * dim_scalar(x.graph(), size + 1);
    x = gather(reshape(move_axis(x, second, first + 1), shape), diagonal, first);
    labels.erase(labels.begin() + second);
  }
  return operand;
}

Operand summed_down_to(const Operand& operand, const Labels& needed) {
  Ints axes;
  Labels kept;
  for (std::int64_t axis = 0; axis < std::ssize(operand.labels); ++axis) {
    contains(needed, operand.labels[axis]) ? kept.push_back(operand.labels[axis]) : axes.push_back(axis);
  }
  return {axes.empty() ? operand.value : reduce(operand.value, axes, "add", false), kept};
}

Operand contract(Operand a, Operand b, const Labels& needed) {
  a = summed_down_to(a, needed + b.labels);
  b = summed_down_to(b, needed + a.labels);
  Labels batch, rows, inner, columns;
  for (const std::int64_t label : a.labels) {
    (!contains(b.labels, label) ? rows : contains(needed, label) ? batch : inner).push_back(label);
  }
  for (const std::int64_t label : b.labels) {
    if (!contains(a.labels, label)) columns.push_back(label);
  }
  const auto sizes = [](const Operand& operand, const Labels& labels) {
    Dims dims;
    for (const std::int64_t label : labels) dims.push_back(operand.value.dim(axis_of(operand.labels, label)));
    return dims;
  };
  const Dims batches = sizes(a, batch), heights = sizes(a, rows), widths = sizes(b, columns);
  const Dim depth = product(sizes(a, inner));
  const Expr left = reshape(arranged(a, batch + rows + inner), joined(batches, {product(heights), depth}));
  const Expr right = reshape(arranged(b, batch + inner + columns), joined(batches, {depth, product(widths)}));
  const Expr result = inner.empty() ? left * right : matmul(left, right);
  return {reshape(result, joined(joined(batches, heights), widths)), batch + rows + columns};
}

Expr einsum(Call& call) {
  std::string equation = call.text("equation");
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  std::vector<Operand> operands = parse_operands(call, std::string_view(equation).substr(0, arrow));

  std::map<std::int64_t, Dim> sizes;
  Labels all;
  for (const auto& [value, labels] : operands) {
    all = all + labels;
    for (int axis = 0; axis < value.rank(); ++axis) {
      Dim& size = sizes.try_emplace(labels[axis], 1).first->second;
      size = broadcast_shapes(call.graph(), {size}, {value.dim(axis)})[0];
    }
  }
  Labels output;
  if (arrow != std::string::npos) {
    const std::int64_t ellipsis_rank = std::distance(sizes.begin(), sizes.lower_bound(0));
    output = parse_labels(std::string_view(equation).substr(arrow + 2), ellipsis_rank);
  } else {
    for (const auto& [label, size] : sizes) {
      if (label < 0 || std::ranges::count(all, label) == 1) output.push_back(label);
    }
  }
  for (const std::int64_t label : output) {
    if (!contains(all, label) || std::ranges::count(output, label) > 1) {
      invalid("each letter in the result of '{}' must appear there once, and also in an input", equation);
    }
  }

  for (Operand& operand : operands) {
    Dims shape;
    for (const std::int64_t label : operand.labels) shape.push_back(sizes[label]);
    operand = without_repeats({broadcast_to(operand.value, shape), operand.labels});
  }
  Operand result = operands[0];
  for (std::size_t next = 1; next < operands.size(); ++next) {
    Labels needed = output;
    for (std::size_t later = next + 1; later < operands.size(); ++later) needed = needed + operands[later].labels;
    result = contract(result, operands[next], needed);
  }
  return arranged(summed_down_to(result, output), output);
}

Expr determinant(Call& call) {
  const Expr x = call.input(0);
  if (x.rank() < 2) invalid("the input has rank {}; expected at least 2", x.rank());
  call.require(equal(x.dim(-2), x.dim(-1)), "the matrices are {} by {}; expected square ones", {x.dim(-2), x.dim(-1)});
  return on_host(call, "determinant", {x}, {{x.element(), dims_between(x, 0, x.rank() - 2)}})[0];
}

const Family family("Linear algebra", [](Registry& registry) {
  registry.add("Det", 11, determinant).note = runs_on_host;
  registry.add("Einsum", 12, einsum);
});

}  // namespace
}  // namespace propfan::onnx
