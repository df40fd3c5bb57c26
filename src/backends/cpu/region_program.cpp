// Turns the body of a Fused node into passes of steps: movement becomes strides, and each Map a loop over a block.
#include <optional>
#include <unordered_map>

#include "backends/cpu/maps.h"
#include "backends/cpu/region.h"
#include "ir/scalar_ops.h"

namespace propfan::cpu {
namespace {

using ir::Expr;
using ir::Op;
using ir::Scalar;

Index bytes_of(DataType type) { return static_cast<Index>(size_of(type)); }

/// A value in memory, with one axis for each of its own.
struct Stored {
  Place place;
  Axes axes;
};

/// The axes of the same elements under another shape, if strides can describe them.
std::optional<Axes> reshape(const Axes& axes, const Shape& shape) {
  Axes source = collapse(axes);
  Axes result(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    Axis& last = source.back();
    if (last.size % shape[axis] != 0) return std::nullopt;
    result[axis] = {shape[axis], last.stride};
    last = {last.size / shape[axis], last.stride * shape[axis]};
    if (last.size == 1) source.pop_back();
  }
  return result;
}

/// Whether they are dense rows with gaps between them, which are cheaper to cut the blocks for than to copy.
bool are_long_rows(const Axes& axes) {
  return axes.size() == 2 && axes[0].stride != 0 && axes[1].stride == 1 && axes[1].size >= block_elements / 3;
}

/// Gives each block its place in the scratch memory, reusing those that no later step reads, to stay in the cache.
void lay_out(Pass& pass) {
  std::unordered_map<Index, const Step*> last_reader;
  for (const Step& step : pass.steps) {
    for (const Place& operand : step.operands) {
      if (operand.base == Place::Base::scratch) last_reader[operand.offset] = &step;
    }
  }
  std::unordered_map<Index, Index> offsets;
  std::unordered_map<Index, std::vector<Index>> unused;  // by the bytes of an element
  const auto settle = [&](Place& place) {
    if (place.base == Place::Base::scratch) {
      place.offset = offsets.at(place.offset);
    } else if (place.type != DataType::undefined) {
      place.advance = bytes_of(place.type);
    }
  };
  const auto lay_out_step = [&](Step& step) {
    if (step.result.base == Place::Base::scratch) {
      std::vector<Index>& blocks = unused[bytes_of(step.result.type)];
      if (step.holds) last_reader.erase(step.result.offset);
      if (blocks.empty() || step.holds) {  // the setup too gets new blocks, as none is unused yet
        blocks.push_back(pass.scratch_bytes);
        pass.scratch_bytes +=
            round_up(std::min(block_elements + step.result.period, pass.count) * bytes_of(step.result.type), 64);
      }
      offsets[step.result.offset] = blocks.back();
      blocks.pop_back();
    }
    settle(step.result);
    for (Place& operand : step.operands) {
      const auto last = operand.base == Place::Base::scratch ? last_reader.find(operand.offset) : last_reader.end();
      settle(operand);
      if (last == last_reader.end() || last->second != &step) continue;
      unused[bytes_of(operand.type)].push_back(operand.offset);
      last_reader.erase(last);
    }
  };
  for (Step& step : pass.setup) {
    last_reader.erase(step.result.offset);  // every block reads it
    lay_out_step(step);
  }
  for (Step& step : pass.steps) lay_out_step(step);
}

class Translator {
 public:
  Translator(const Routines& simd, SymbolValues symbols) : simd_(simd), symbols_(symbols) {}

  RegionProgram run(Expr result) {
    write(result, {.base = Place::Base::output, .type = result.element()});
    return std::move(program_);
  }

 private:
  /// A pass that is being written, with the places of the values that it has so far.
  struct OpenPass {
    Pass pass;
    std::unordered_map<const ir::Node*, Place> values;
  };

  /// A Reshape keeps the order of the elements, which is all that a pass goes by.
  static Expr skip_reshapes(Expr x) {
    while (x.is(Op::Reshape)) x = x->input(0);
    return x;
  }

  void write(Expr x, const Place& to) {
    x = skip_reshapes(x);
    OpenPass open{{.count = element_count(shape_of(x, symbols_))}, {}};
    std::vector<Step>& steps = open.pass.steps;
    if (x.is(Op::Map)) {
      const Place value = convert(open, compute(open, x), to.type);
      if (!steps.empty() && value.base == Place::Base::scratch && steps.back().result.offset == value.offset &&
          !steps.back().holds) {
        steps.back().result = to;
      } else {
        steps.push_back({.kind = Step::Kind::convert, .operands = {value}, .result = to});
      }
    } else {
      const Stored source = locate(x);
      steps.push_back({.operands = {source.place}, .result = to, .axes = collapse(source.axes)});
    }
    lay_out(open.pass);
    program_.passes.push_back(std::move(open.pass));
  }

  Stored dense(const Place& place, Expr x) const {
    return {place, make_axes(shape_of(x, symbols_), strides_of(x, symbols_), x.rank())};
  }

  /// Gives the value a pass of its own.
  Stored store(Expr x) {
    if (!stored_.contains(x.node)) {
      const Place place{.base = Place::Base::workspace, .offset = program_.workspace_bytes, .type = x.element()};
      program_.workspace_bytes += round_up(element_count(shape_of(x, symbols_)) * bytes_of(place.type), 64);
      write(x, place);
      stored_[x.node] = place;
    }
    return dense(stored_[x.node], x);
  }

  Stored locate(Expr x) {
    const ir::Attributes& attributes = x->attributes;
    if (x.is(Op::Input)) {
      return dense({Place::Base::input, static_cast<std::size_t>(attributes.integer("index")), 0, x.element()}, x);
    }
    if (x.is(Op::Constant)) {
      return dense({.offset = reinterpret_cast<std::intptr_t>(attributes.tensor("value").data()), .type = x.element()},
                   x);
    }
    if (x.is(Op::Map)) return store(x);

    const Shape shape = shape_of(x, symbols_);
    Stored source = locate(x->input(0));
    if (x.is(Op::Reshape)) {
      const std::optional<Axes> axes = reshape(source.axes, shape);
      return axes ? Stored{source.place, *axes} : dense(store(x->input(0)).place, x);
    }
    Axes axes = source.axes;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (x.is(Op::Transpose)) {
        axes[axis] = source.axes[attributes.ints("permutation")[axis]];
      } else if (x.is(Op::Broadcast)) {
        if (axes[axis].size != shape[axis]) axes[axis] = {shape[axis], 0};
      } else {
        const Index stride = axes[axis].stride;
        source.place.offset += attributes.dims("starts")[axis].evaluate(symbols_) * stride * bytes_of(x.element());
        axes[axis] = {shape[axis], shape[axis] == 1 ? 0 : stride * attributes.ints("steps")[axis]};
      }
    }
    return {source.place, axes};
  }

  /// Until `lay_out`, the offset of a block is a number that names it.
  static Place add(OpenPass& open, std::vector<Step>& steps, Step step, DataType type) {
    step.result = {.base = Place::Base::scratch,
                   .offset = std::ssize(open.pass.setup) + std::ssize(open.pass.steps),
                   .type = type};
    return steps.emplace_back(std::move(step)).result;
  }

  Place load(OpenPass& open, Expr x) {
    const Stored source = locate(x);
    const Axes axes = collapse(source.axes);
    if (axes.size() == 1 && axes[0].stride == 1) return source.place;
    if (are_long_rows(axes) && (open.pass.row == 0 || open.pass.row == axes[1].size)) {
      Place rows = source.place;
      rows.period = open.pass.row = axes[1].size;
      rows.leap = axes[0].stride * bytes_of(x.element());
      return rows;
    }
    if (open.pass.count > 8 * block_elements && is_transposition(axes, bytes_of(x.element()))) return store(x).place;
    const bool is_uniform = axes.size() == 1 && axes[0].stride == 0;
    if (axes.size() == 2 && axes[0].stride == 0 && axes[1].size <= 2 * block_elements) {
      add(open, open.pass.setup, {.operands = {source.place}, .axes = axes}, x.element());
      open.pass.setup.back().result.period = axes[1].size;
      return open.pass.setup.back().result;
    }
    const bool holds = !is_uniform && axes.back().stride == 0 && axes.back().size >= 2 * block_elements;
    return add(open, is_uniform ? open.pass.setup : open.pass.steps,
               {.operands = {source.place}, .axes = axes, .holds = holds}, x.element());
  }

  Place convert(OpenPass& open, const Place& value, DataType type, bool saturate = true) const {
    if (value.type == type) return value;
    const MapFunction function = find_cast(simd_, value.type, type);
    const Step::Kind kind = function != nullptr ? Step::Kind::map : Step::Kind::convert;
    return add(open, open.pass.steps, {.kind = kind, .operands = {value}, .function = function, .saturate = saturate},
               type);
  }

  Place apply(OpenPass& open, const ir::Node& node) {
    const DataType type = node.type().element;
    if (const std::optional<Chain> chain = find_chain(simd_, node.result())) {
      Step step{.kind = Step::Kind::map, .function = chain->function, .numbers = chain->numbers};
      step.operands[0] = convert(open, compute(open, chain->source), chain->source.element());
      for (std::size_t index = 0; index < chain->operands.size(); ++index) {
        const Expr operand = chain->operands[index];
        step.operands[index + 1] = convert(open, compute(open, operand), operand.element());
      }
      return add(open, open.pass.steps, step, type);
    }
    if (node.scalar == Scalar::cast) {
      const bool saturate = !node.attributes.has("saturate") || node.attributes.flag("saturate");
      return convert(open, compute(open, node.input(0)), type, saturate);
    }
    Step step{.kind = node.scalar == Scalar::check_index ? Step::Kind::check_index : Step::Kind::map};
    for (std::size_t index = 0; index < node.inputs.size(); ++index) {
      step.operands[index] =
          convert(open, compute(open, node.inputs[index]), working_type(node.inputs[index].element()));
    }
    step.function = find_map(simd_, node.scalar, working_type(node.inputs.back().element()));
    const Place result = add(open, open.pass.steps, step, working_type(type));
    // Integers wrap after every operation; floats stay wide.
    return result.type == DataType::int64 ? convert(open, result, type) : result;
  }

  Place compute(OpenPass& open, Expr x) {
    x = skip_reshapes(x);
    if (const auto found = open.values.find(x.node); found != open.values.end()) return found->second;
    const Place value = x.is(Op::Map) ? apply(open, *x.node) : load(open, x);
    return open.values[x.node] = value;
  }

  const Routines& simd_;
  SymbolValues symbols_;
  RegionProgram program_;
  std::unordered_map<const ir::Node*, Place> stored_;
};

}  // namespace

RegionProgram translate_region(const Routines& simd, const ir::Graph& body, SymbolValues symbols) {
  return Translator(simd, symbols).run(body.outputs()[0].value);
}

}  // namespace propfan::cpu
