// Each value keeps its elements at their positions, and gets padding at the end of every axis whose size varies. What
// the padding holds is arbitrary. So a node that computes each position by itself stays as it is, and the others are
// kept from reading the padding, and from failing on it.
#include "passes/state/pad_to_capacity.h"

#include <algorithm>
#include <cmath>

#include "core/dim_walk.h"
#include "core/types.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

class Padder {
 public:
  Padder(const Graph& old, const std::map<int, Dim>& bounds, std::span<const int> buffers)
      : old_(old), bounds_(bounds), buffers_(buffers) {}

  Padded run() {
    for (const Port& port : old_.outputs()) {
      if (varies(port.value.shape()) && !is_buffer(port.value)) {
        fail(ErrorCode::unsupported, "the size of output '{}' depends on the length of the caches", port.name);
      }
    }
    for (const Requirement& requirement : old_.requirements()) result_.guards.push_back(requirement.condition);
    const Rule rule = [&](Rewriter& rewriter, const Node& node) {
      if (graph_ == nullptr) add_inputs(rewriter.graph());
      const auto is_varying = [&](int symbol) { return bounds_.contains(symbol); };
      if (node.op != Op::Input && std::ranges::none_of(symbols_used(node), is_varying)) return Exprs{};
      const Expr value = pad_node(node, rewriter.inputs(node));
      if (value.shape() != padded(node.type().shape)) refuse(node);
      return Exprs{value};
    };
    // The rule takes every node with such a size, so this meets only requirements, which have become guards.
    result_.graph = rewrite(old_, {.rule = rule, .dim = [&](const Dim& dim) { return varies(dim) ? Dim(1) : dim; }});
    for (const Requirement& requirement : result_.graph->requirements())
      result_.guards.push_back(requirement.condition);
    return std::move(result_);
  }

 private:
  [[noreturn]] static void refuse(const Node& node) {
    fail(ErrorCode::unsupported, "{} depends on the length of the caches", describe(node));
  }

  bool varies(const Dim& dim) { return is_varying_(dim) != 0; }
  bool varies(std::span<const Dim> dims) {
    return std::ranges::any_of(dims, [&](const Dim& dim) { return varies(dim); });
  }

  [[nodiscard]] bool is_buffer(Expr x) const {
    return x.is(Op::Input) && std::ranges::count(buffers_, x->attributes.integer("index")) != 0;
  }

  Dim padded(const Dim& size) {
    if (!varies(size)) return size;
    const Dim bound = to_bound_(size);
    result_.guards.push_back(less(0, size) * less_equal(size, bound));
    return bound;
  }

  Dims padded(Dims shape) {
    for (Dim& size : shape) size = padded(size);
    return shape;
  }

  void add_inputs(Graph& graph) {
    graph_ = &graph;
    for (const Port& port : old_.inputs()) {
      Type type = port.value.type();
      result_.is_flat.push_back(varies(type.shape) && !is_buffer(port.value));
      type.shape = padded(type.shape);
      if (result_.is_flat.back() && type.element == DataType::string) refuse(*port.value.node);
      if (result_.is_flat.back()) type.shape = {product(type.shape)};
      graph.add_input(port.name, type);
    }
  }

  /// An int64 vector.
  Expr as_data(const Dims& values) {
    if (!varies(values)) return dims_tensor(*graph_, values);
    const auto index = std::ranges::find(result_.sizes, values) - result_.sizes.begin();
    if (index == std::ssize(result_.sizes)) {
      result_.sizes.push_back(values);
      graph_->add_input(text("sizes {}", index), {DataType::int64, {std::ssize(values)}});
    }
    return graph_->inputs()[old_.inputs().size() + index].value;
  }

  Expr as_scalar(const Dim& value) { return reshape(as_data({value}), {}); }

  Expr positions(const Dims& shape, int axis) {
    return iota_along(*graph_, padded(shape[axis]), axis, static_cast<int>(shape.size()));
  }

  /// `x`, which stands for a value of that shape, with `number` in the padding of all axes.
  Expr fill_padding(Expr x, const Dims& shape, double number) {
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (varies(shape[axis])) x = select(positions(shape, axis) < as_scalar(shape[axis]), x, scalar_like(x, number));
    }
    return x;
  }

  /// A Gather that cannot fail, for indices that may be out of range where the result is padding.
  Expr pick(Expr x, Expr indices, std::int64_t axis) {
    const Expr last = dim_scalar(*graph_, x.dim(axis) - 1);
    return gather(x, map(Scalar::min, map(Scalar::max, indices, 0), last), axis);
  }

  /// Whether all padding follows all elements in memory.
  bool is_packed(const Dims& shape) {
    const auto first = std::ranges::find_if(shape, [](const Dim& size) { return size != 1; });
    return first == shape.end() || !varies(std::span(first + 1, shape.end()));
  }

  /// A vector that starts with the dense elements of a value of that shape.
  Expr pack(Expr x, const Dims& shape) {
    const Expr flat = reshape(x, {product(x.shape())});
    if (is_packed(shape)) return flat;
    const Dims strides = dense_strides(x.shape());
    Expr rest = iota(*graph_, flat.dim(0));
    Expr place = scalar_like(rest, 0);
    for (std::size_t axis = shape.size(); axis-- > 1;) {
      if (shape[axis] == 1) continue;
      const Expr size = as_scalar(shape[axis]);
      place = place + (map(Scalar::mod, rest, size) * dim_scalar(*graph_, strides[axis]));
      rest = rest / size;
    }
    return pick(flat, place + (rest * dim_scalar(*graph_, strides[0])), 0);
  }

  Expr unpack(Expr flat, const Dims& shape) {
    if (is_packed(shape)) return reshape(flat, padded(shape));
    const Dims strides = dense_strides(shape);
    Expr place = ir::scalar(*graph_, DataType::int64, 0);
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] != 1) place = place + (positions(shape, axis) * as_scalar(strides[axis]));
    }
    return pick(flat, broadcast_to(place, padded(shape)), 0);
  }

  /// The varying sizes, and the number of elements between them.
  Dims skeleton(const Dims& shape) {
    Dims result = {1};
    for (const Dim& size : shape) {
      if (varies(size)) {
        result.insert(result.end(), {size, 1});
      } else {
        result.back() = result.back() * size;
      }
    }
    return result;
  }

  Expr pad_reshape(Expr x, const Dims& from, const Dims& to) {
    return skeleton(from) == skeleton(to) ? reshape(x, padded(to)) : unpack(pack(x, from), to);
  }

  Expr pad_slice(const Node& node, Expr x) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      const Dim& start = node.attributes.dims("starts")[axis];
      const std::int64_t step = node.attributes.ints("steps")[axis];
      const Dim& size = node.type().shape[axis];
      const bool is_inside = !varies(size) || (step == 1 && less_equal(start + padded(size), x.dim(axis)) == 1);
      x = !varies(start) && is_inside
              ? slice_axis(x, axis, start, padded(size), step)
              : pick(x, as_scalar(start) + (iota(*graph_, padded(size)) * dim_scalar(*graph_, step)), axis);
    }
    return x;
  }

  /// `sizes` are the real ones along the axis.
  Expr join(const Exprs& parts, const Dims& sizes, std::int64_t axis) {
    const Expr all = concat(parts, axis);
    const Expr position = iota(*graph_, all.dim(axis));
    Expr source = position;
    Dim end = 0;
    for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
      end = end + sizes[i];
      if (!varies(sizes[i])) continue;
      source =
          source + select(position < as_scalar(end), scalar_like(source, 0), as_scalar(padded(sizes[i]) - sizes[i]));
    }
    return source == position ? all : pick(all, source, axis);
  }

  Expr pad_concat(const Node& node, const Exprs& parts) {
    const std::int64_t axis = node.attributes.integer("axis");
    Dims sizes;
    for (const Expr part : node.inputs) sizes.push_back(part.dim(axis));
    return join(parts, sizes, axis);
  }

  Expr pad_pad(const Node& node, Expr x, Expr fill) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      const Dims sizes = {node.attributes.dims("before")[axis], node.input(0).dim(axis),
                          node.attributes.dims("after")[axis]};
      const auto border = [&](const Dim& size) {
        Dims shape = x.shape();
        shape[axis] = padded(size);
        return broadcast_to(fill, shape);
      };
      if (sizes[0] != 0 || sizes[2] != 0) x = join({border(sizes[0]), x, border(sizes[2])}, sizes, axis);
    }
    return x;
  }

  Expr pad_gather(const Node& node, Expr table, Expr indices) {
    const std::int64_t axis = node.attributes.integer("axis");
    const Dim& size = node.input(0).dim(axis);
    indices = fill_padding(indices, node.input(1).shape(), 0);
    if (varies(size)) indices = map(Scalar::check_index, cast(indices, DataType::int64), as_scalar(size));
    return gather(table, indices, axis);
  }

  Expr pad_reduce(const Node& node, Expr x) {
    const std::string& op = node.attributes.text("op");
    Dims reduced = x.shape();
    for (const std::int64_t axis : node.attributes.ints("axes")) reduced[axis] = node.input(0).dim(axis);
    if (op == "add" || op == "mul") return rebuild(node, {fill_padding(x, reduced, op == "add" ? 0 : 1)});
    // The first element changes no minimum and no maximum.
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (!varies(reduced[axis])) continue;
      if (op == "mean") refuse(node);
      x = select(positions(reduced, axis) < as_scalar(reduced[axis]), x, slice_axis(x, axis, 0, 1));
    }
    return rebuild(node, {x});
  }

  /// Whether each element of the result depends on no padding, unless it is padding itself.
  bool ignores_padding(const Node& node) {
    const Expr x = node.input(0);
    switch (node.op) {
      case Op::Map:
      case Op::Transpose:
      case Op::PrefixScan:
      case Op::CachedAttention:
        return true;
      case Op::MatMul:
      case Op::Norm:
        return !varies(x.dim(-1));
      case Op::Softmax:
      case Op::ArgReduce:
        return !varies(x.dim(node.attributes.integer("axis")));
      default:
        return false;
    }
  }

  Expr pad_node(const Node& node, Exprs inputs) {
    const Dims& shape = node.type().shape;
    switch (node.op) {
      case Op::Input: {
        const std::int64_t index = node.attributes.integer("index");
        const Expr input = graph_->inputs()[index].value;
        return result_.is_flat[index] ? fill_padding(unpack(input, shape), shape, 0) : input;
      }
      case Op::Dims:
        return cast(reshape(as_data(node.attributes.dims("values")), shape), node.type().element);
      case Op::Iota:
        return iota(*graph_, padded(shape[0]), node.type().element);
      case Op::Broadcast:
        for (int axis = 0; axis < std::ssize(shape); ++axis) {
          const Dim& size = node.input(0).dim(axis);
          if (size != 1 && size != shape[axis] && (varies(size) || varies(shape[axis]))) refuse(node);
        }
        return broadcast_to(inputs[0], padded(shape));
      case Op::Reshape:
        return pad_reshape(inputs[0], node.input(0).shape(), shape);
      case Op::Slice:
        return pad_slice(node, inputs[0]);
      case Op::Concat:
        return pad_concat(node, inputs);
      case Op::Pad:
        return pad_pad(node, inputs[0], inputs[1]);
      case Op::Gather:
        return pad_gather(node, inputs[0], inputs[1]);
      case Op::Reduce:
        return pad_reduce(node, inputs[0]);
      default:
        if (!ignores_padding(node)) refuse(node);
        if (node.result().is(Scalar::check_index)) {
          inputs = {fill_padding(inputs[0], shape, 0), fill_padding(inputs[1], shape, 1)};
        }
        return rebuild(node, std::move(inputs));
    }
  }

  const Graph& old_;
  const std::map<int, Dim>& bounds_;
  std::span<const int> buffers_;
  LargestOverSymbols is_varying_{[this](int symbol) { return bounds_.contains(symbol) ? 1 : 0; }};
  DimRewriter to_bound_{[this](const Dim& atom) {
    return atom.is_symbol() && bounds_.contains(atom.symbol_number()) ? bounds_.at(atom.symbol_number()) : atom;
  }};
  Graph* graph_ = nullptr;
  Padded result_;
};

}  // namespace

Padded pad_to_capacity(const Graph& graph, const std::map<int, Dim>& bounds, std::span<const int> buffers) {
  return Padder(graph, bounds, buffers).run();
}

}  // namespace propfan::passes
