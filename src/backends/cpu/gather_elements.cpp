// A position is check_index(index, size) * stride + offset + the sum of each axis's step times the place along it.
#include "backends/cpu/gather_elements.h"

#include <cstring>

#include "backends/cpu/strided.h"
#include "passes/match.h"
#include "passes/simplify/affine.h"

namespace propfan::cpu {

using namespace ir;

namespace {

constexpr const char* form = "element gather";
/// Finding the start of a shorter row costs more than storing its positions.
constexpr Index least_row = 16;

std::optional<Dim> one_size(Expr x) {
  const std::optional<passes::Affine> affine = passes::affine_of(x);
  return affine && affine->is_uniform() ? std::optional(affine->offset) : std::nullopt;
}

/// Takes affine terms off a sum, and gives their total.
passes::Affine peel_places(Expr& x, const Uses& uses) {
  passes::Affine total{.steps = Dims(x.rank()), .offset = 0};
  while (x.is(Scalar::add) && uses.has_one_reader(x)) {
    const std::optional<passes::Affine> term = passes::affine_of(x->input(1));
    if (!term) break;
    std::ranges::transform(total.steps, term->steps, total.steps.begin(), std::plus<>());
    total.offset = total.offset + term->offset;
    x = x->input(0);
  }
  return total;
}

Expr fuse(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::Gather || node.input(0).rank() != 1 || node.type().element == DataType::string) return {};
  Expr x = node.input(1);
  if (x.rank() < 2 || x.dim(-1).upper() < least_row) return {};
  const passes::Affine places = peel_places(x, rewriter.uses());
  x = unbroadcast(x);
  const std::optional<Dim> stride = x.is(Scalar::mul) ? one_size(x->input(1)) : Dim(1);
  if (x.is(Scalar::mul)) x = unbroadcast(x->input(0));
  const std::optional<Dim> size = x.is(Scalar::check_index) ? one_size(x->input(1)) : std::nullopt;
  if (places.is_uniform() || !stride || !size) return {};

  const Exprs inputs = {rewriter[node.input(0)], rewriter[unbroadcast(x->input(0))]};
  const Dims& shape = node.type().shape;
  const auto body = std::make_shared<Graph>();
  body->reserve_symbols(rewriter.graph().symbol_count());
  const Expr table = body->add_input("", inputs[0].type());
  const Expr indices = broadcast_to(check_index(body->add_input("", inputs[1].type()), *size), shape);
  Expr positions = (indices * dim_scalar(*body, *stride)) + dim_scalar(*body, places.offset);
  for (int axis = 0; axis < indices.rank(); ++axis) {
    positions =
        positions + (iota_along(*body, shape[axis], axis, indices.rank()) * dim_scalar(*body, places.steps[axis]));
  }
  body->add_output("", gather(table, positions, 0));
  Attributes attributes;
  attributes.set_text("form", form).set_dim("size", *size).set_dim("stride", *stride);
  attributes.set_dim("offset", places.offset).set_dims("steps", places.steps);
  return rewriter.graph().add_typed(Op::Fused, inputs, attributes, node.types, {body}).result();
}

/// The sizes of one launch.
struct Walk {
  Walk(const Node& gather, SymbolValues symbols)
      : node(gather),
        size(node.attributes.dim("size").evaluate(symbols)),
        stride(node.attributes.dim("stride").evaluate(symbols)),
        offset(node.attributes.dim("offset").evaluate(symbols)),
        table_size(node.input(0).dim(0).evaluate(symbols)) {
    const Shape shape = shape_of(node.result(), symbols);
    const Shape given = shape_of(node.input(1), symbols);
    places = make_axes(shape, evaluate(node.attributes.dims("steps"), symbols), shape.size());
    indices = make_axes(shape, strides_of(node.input(1), symbols), shape.size());
    for (std::size_t axis = 0; axis < shape.size(); ++axis) indices[axis].stride *= given[axis] == 1 ? 0 : 1;
    Axes all = places;
    all.push_back({.size = size, .stride = stride});
    Index last = offset;
    for (const Axis& axis : all) last += (axis.size - 1) * axis.stride;
    is_inside = offset >= 0 && last < table_size && std::ranges::min(all, {}, &Axis::stride).stride >= 0;
  }

  /// `bytes` is the size of an element.
  template <class Size>
  void copy(const Arguments& arguments, Index begin, Index end, Size bytes) const {
    const auto* table = static_cast<const std::byte*>(arguments.inputs[0]);
    auto* to = static_cast<std::byte*>(arguments.outputs[0]) + (begin * bytes);
    const auto [width, step] = places.back();
    // Copies, since a store of bytes could change any member.
    const Index index_step = indices.back().stride;
    const Index limit = size;
    const Index factor = stride;
    while (begin < end) {
      const Index* index = static_cast<const Index*>(arguments.inputs[1]) + offset_of(indices, begin);
      Index place = offset + offset_of(places, begin);
      const Index count = std::min(width - (begin % width), end - begin);
      const auto copy_row = [&, step = step](const auto& check) {
        for (Index left = count; left > 0; --left, index += index_step, place += step, to += bytes) {
          std::memcpy(to, table + (check(place + (checked_index(node, *index, limit) * factor)) * bytes), bytes);
        }
      };
      if (is_inside) {
        copy_row(std::identity());
      } else {
        copy_row([&](Index position) { return checked_index(node, position, table_size); });
      }
      begin += count;
    }
  }

  const Node& node;
  Index size;
  Index stride;
  Index offset;
  Index table_size;
  Axes places;
  Axes indices;
  bool is_inside;  // every position is in the table, whatever the indices
};

}  // namespace

GraphPtr fuse_element_gathers(const Graph& graph) { return rewrite_values(graph, fuse); }

bool is_element_gather(const Node& node) { return node.op == Op::Fused && node.attributes.text("form") == form; }

KernelPtr make_element_gather(const Resources& resources, const Node& node) {
  return make_kernel("copy", [&resources, &node](SymbolValues symbols) {
    const Walk walk(node, symbols);
    const Split split(resources, count_of(walk.places), 0.8);
    return make_launch([=](const Arguments& arguments) {
      with_size(static_cast<Index>(size_of(walk.node.type().element)), [&](auto bytes) {
        split.run([&](Index begin, Index end, int /*slot*/) { walk.copy(arguments, begin, end, bytes); });
      });
    });
  });
}

}  // namespace propfan::cpu
