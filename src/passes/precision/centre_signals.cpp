// Finds a first Conv whose channels are each normalised over space, and centres its operand.
#include "passes/precision/centre_signals.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "passes/layout.h"
#include "passes/match.h"
#include "passes/precision/magnitudes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A Conv on so many is quantised in an 8-bit engine, by the range that was measured for its operand as it is.
constexpr std::int64_t many_channels = 8;

struct Match {
  Expr conv;
  std::vector<const Node*> moves;  // the Reshapes and Transposes from there to the Norm
};

std::optional<Match> find_instance_norm(const Node& norm, const Uses& uses) {
  if (norm.op != Op::Norm || !norm.attributes.flag("centre")) return std::nullopt;
  Match match;
  Expr x = norm.input(0);
  for (; (x.is(Op::Reshape) || x.is(Op::Transpose)) && only_reader(uses, x); x = x->input(0)) {
    match.moves.insert(match.moves.begin(), x.node);
  }
  if (x.is(Scalar::add) && only_reader(uses, x) && x.rank() > 0 && is_weight(x->input(1)) &&
      (uniform_value(x->input(1)) || repeated_vector(x->input(1), x.dim(-1)))) {
    x = x->input(0);
  }
  if (!x.is(Op::Conv) || x.element() != DataType::float32 || !only_reader(uses, x)) return std::nullopt;
  Layout layout = Layout::dense(x.shape());
  if (!std::ranges::all_of(match.moves, [&](const Node* move) { return layout.follow(*move); })) return std::nullopt;
  const Layout::Runs& row = layout.axes().back();
  const Dim space = product(std::span(x.shape()).subspan(1, x.shape().size() - 2));
  if (row.size() != 1 || row[0].size != space || row[0].stride != x.dim(-1)) return std::nullopt;
  match.conv = x;
  return match;
}

/// Zeros around an image make an edge as high as its level. In two dimensions that is enough of the variance for the
/// rounding not to show.
bool has_padded_image(const Node& conv) {
  const Sliding sliding = Sliding::of(conv);
  const Dims none(sliding.before.size());
  return none.size() > 1 && (sliding.before != none || sliding.after != none);
}

Expr build_centred(const Rewriter& rewriter, const Node& old) {
  const Expr x = rewriter[old.input(0)];
  Sliding sliding = Sliding::of(old);
  Ints space(sliding.before.size());
  std::iota(space.begin(), space.end(), 1);
  const Expr mean = reduce(x, space, "mean");
  // A NaN that the strides step over must stay harmless.
  const Expr level = select(map(Scalar::abs, mean) < 1e30, mean, scalar_like(mean, 0));
  const auto around = [](Dims& sizes) {
    Dims all = std::exchange(sizes, Dims(sizes.size()));
    all.insert(all.begin(), 0);
    all.emplace_back(0);
    return all;
  };
  const Expr centred = pad(x, around(sliding.before), around(sliding.after)) - level;
  return conv(centred, rewriter[old.input(1)], sliding, old.attributes.integer("groups"));
}

}  // namespace

GraphPtr centre_signals(const Graph& graph, bool only_few_channels) {
  std::vector<Magnitude> magnitudes;
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const std::optional<Match> match = find_instance_norm(node, rewriter.uses());
    if (!match || has_padded_image(*match->conv.node)) return {};
    if (only_few_channels && match->conv->input(1).dim(-1).upper() >= many_channels) return {};
    if (magnitudes.empty()) magnitudes = guess_magnitudes(graph);
    if (!magnitudes[match->conv->input(0)->id].is_raw) return {};
    std::vector<std::string>& sources = rewriter.graph().current_sources;
    const std::vector<std::string> of_norm = std::exchange(sources, match->conv->sources);
    Exprs inputs = rewriter.inputs(node);
    inputs[0] = reshape(build_centred(rewriter, *match->conv.node), match->conv.shape());
    sources = of_norm;
    for (const Node* move : match->moves) inputs[0] = rebuild(*move, {inputs[0]});
    return rebuild(node, std::move(inputs));
  });
}

}  // namespace propfan::passes
