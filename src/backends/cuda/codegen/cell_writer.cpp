// Loads, scalar operations and stores, with the chain choosing between two pointers and two sets of strides.
#include "backends/cuda/codegen/cell_writer.h"

#include <utility>

namespace propfan::cuda {

using ir::Recurrence;
using std::size_t;

CellWriter::CellWriter(const Site& site, IndexWriter& code, const std::string& chain)
    : recurrence_(site.node),
      code_(code),
      writer_(site.session, code, site.node),
      chain_(code.variable(chain, static_cast<std::int64_t>(recurrence_.chains), true)) {}

std::string CellWriter::for_chain(const std::string& first, const std::string& last, bool early) {
  return first == last ? first : code_.define("auto", text("{} ? {} : {}", code_.index(chain_), last, first), early);
}

bool CellWriter::is_constant(size_t index) const {
  const ir::Exprs& inputs = recurrence_.node.inputs;
  return inputs[index].is(ir::Op::Constant) &&
         inputs[recurrence_.input(recurrence_.chains - 1, index)].is(ir::Op::Constant);
}

std::string CellWriter::input(size_t index) {
  const auto of = [&](size_t chain) {
    const size_t place = recurrence_.input(chain, index);
    return code_.request_input(recurrence_.node, place,
                               type_name(recurrence_.node.inputs[place].element()) + "::Stored");
  };
  const std::string first = of(0);
  return for_chain(first, of(recurrence_.chains - 1), is_constant(index));
}

std::string CellWriter::output(size_t index) {
  const std::string first = writer_.output(index);
  return for_chain(first, writer_.output(recurrence_.result(recurrence_.chains - 1, index)), false);
}

std::string CellWriter::load(const std::string& pointer, DataType type, const Index& offset, const Condition& guard) {
  return writer_.load(pointer, type, {offset}, {guard}, false)[0];
}

std::string CellWriter::load_input(size_t index, const Indices& position, const Condition& guard) {
  const ir::Exprs& inputs = recurrence_.node.inputs;
  Dims strides = strides_of(inputs[index]);
  const Dims others = strides_of(inputs[recurrence_.input(recurrence_.chains - 1, index)]);
  std::string pointer = input(index);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] == others[axis]) continue;
    const std::string first = code_.number(std::exchange(strides[axis], 0));
    const std::string stride = for_chain(first, code_.number(others[axis]), true);
    pointer += text(" + {} * {}", code_.index(position[axis]), stride);
  }
  return load(pointer, inputs[index].element(), strided_offset(position, strides), guard);
}

void CellWriter::store(size_t index, const Cell& cell, const Index& step, const std::string& value) {
  const std::string pointer = output(index);
  if (recurrence_.node.types[index].element == DataType::float16) writer_.check_range({value}, cell.is_real);
  const std::string place = code_.index((step * recurrence_.batch + cell.row) * recurrence_.hidden + cell.unit);
  code_.line(text("if ({}) {}[{}] = {}::encode({});", code_.holds(cell.is_real), pointer, place,
                  type_name(recurrence_.node.types[index].element), value));
}

void CellWriter::load_first_states(Cell& cell) {
  cell.inputs.resize(recurrence_.step.inputs().size());
  for (size_t i = 0; i < recurrence_.states; ++i) {
    cell.inputs[i] = code_.declare("float", load_input(i, {cell.row, cell.unit}, {}));
  }
}

void CellWriter::load_states(Cell& cell) {
  cell.inputs.resize(recurrence_.step.inputs().size());
  for (size_t i = 0; i < recurrence_.states; ++i) {
    const Index place = cell.row * recurrence_.hidden + cell.unit;
    cell.inputs[i] = code_.declare("float", load(output(i), recurrence_.node.types[i].element, place));
  }
}

void CellWriter::store_states(const Cell& cell) {
  for (size_t i = 0; i < recurrence_.states; ++i) store(i, cell, 0, cell.inputs[i]);
}

void CellWriter::load_streams(Cell& cell, const Index& step) {
  for (size_t i = 0; i < cell.inputs.size(); ++i) {
    if (recurrence_.role(i) != Recurrence::Role::stream) continue;
    cell.inputs[i] = load_input(i, {step, cell.row, cell.unit}, cell.is_real);
  }
}

Names CellWriter::compute(const Cell& cell, const Sums& sums, const ir::Exprs& values) {
  for (const ir::Node* inner : recurrence_.step.nodes()) {
    if (const std::optional<Recurrence::Gate> gate = recurrence_.gate(*inner)) {
      writer_.fix(inner->result(), {sums(*gate)});
    } else if (inner->op == ir::Op::Input) {
      writer_.fix(inner->result(), {cell.inputs[inner->attributes.integer("index")]});
    }
  }
  Names names;
  for (const ir::Expr value : values)
    names.push_back(code_.define("float", writer_.values(value, {Lane{Indices(2)}})[0]));
  return names;
}

std::string CellWriter::left_operand(const Cell& cell, const Sums& sums, size_t product) {
  const ir::Expr operand = recurrence_.products[product]->inputs[0];
  const Names names = compute(cell, sums, {operand});
  if (operand.element() == DataType::float16) writer_.check_range(names, cell.is_real);
  return names[0];
}

void CellWriter::finish_step(const Cell& cell, const Sums& sums, const Index& step) {
  const Names names = compute(cell, sums, recurrence_.outputs());
  for (size_t i = 0; i < recurrence_.states; ++i) code_.line(text("{} = {};", cell.inputs[i], names[i]));
  for (size_t i = recurrence_.states; i < names.size(); ++i) store(i, cell, step, names[i]);
}

GeneratedKernel finish_cell_kernel(const IndexWriter& code, std::string name, const Dim& blocks,
                                   const std::string& definitions) {
  GeneratedKernel kernel = finish_kernel(code, std::move(name), 256, blocks);
  kernel.source = prelude(true) + definitions + kernel.source;
  return kernel;
}

}  // namespace propfan::cuda
