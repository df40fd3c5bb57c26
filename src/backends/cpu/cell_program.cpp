// Each value of a step becomes one instruction, which points at its stretch or computes it.
#include "backends/cpu/cell_program.h"

#include <cstring>

#include "backends/cpu/maps.h"
#include "core/types.h"
#include "ir/build.h"

namespace propfan::cpu {

using ir::Op;

CellProgram::CellProgram(const Routines& simd, const ir::Recurrence& recurrence, const ir::Exprs& results)
    : hidden_(recurrence.hidden), stride_(round_up(hidden_, line_floats)), padded_(round_up(hidden_, simd.lanes)) {
  std::vector<std::optional<std::size_t>> done(recurrence.step.nodes().size());
  for (const ir::Expr result : results) {
    std::size_t place = translate(simd, recurrence, result, done);
    // A state may be overwritten by an earlier result.
    if (results.size() > 1 && instructions_[place].kind == Instruction::Kind::state) {
      place = add({Instruction::Kind::convert, {place}, nullptr, DataType::float32, DataType::float32});
    }
    results_.push_back(place);
  }
  places_floats_ = round_up(std::ssize(instructions_) * Index{sizeof(void*)} / float_bytes, line_floats);
}

std::size_t CellProgram::add(Instruction instruction) {
  instructions_.push_back(std::move(instruction));
  return instructions_.size() - 1;
}

std::size_t CellProgram::translate(const Routines& simd, const ir::Recurrence& recurrence, ir::Expr x,
                                   std::vector<std::optional<std::size_t>>& done) {
  using Kind = Instruction::Kind;
  if (const std::optional<std::size_t> known = done[x->id]) return *known;
  Instruction instruction{.kind = Kind::map, .to = x.element()};
  if (const std::optional<double> number = ir::uniform_value(x)) {
    instruction.kind = Kind::number;
    instruction.numbers.resize(hidden_);
    const std::vector<double> row(hidden_, *number);
    convert(row.data(), DataType::float64, instruction.numbers.data(), x.element(), hidden_);
  } else if (x.is(Op::Input)) {
    instruction.operands[0] = x->attributes.integer("index");
    instruction.kind = instruction.operands[0] < recurrence.states ? Kind::state : Kind::stream;
  } else if (const std::optional<ir::Recurrence::Gate> gate = recurrence.gate(*x.node)) {
    instruction.kind = Kind::gate;
    instruction.operands[0] = gate->number;
    for (std::size_t product = 0; product < gate->product; ++product)
      instruction.operands[0] += recurrence.gates(product);
  } else {
    for (std::size_t i = 0; i < x->inputs.size(); ++i) {
      instruction.operands.at(i) = translate(simd, recurrence, x->inputs[i], done);
    }
    instruction.from = x->inputs.back().element();
    instruction.function = x.is(ir::Scalar::cast) ? find_cast(simd, instruction.from, instruction.to)
                                                  : find_map(simd, x->scalar, instruction.from);
    PROPFAN_ASSERT(instruction.function != nullptr || x.is(ir::Scalar::cast));
    if (instruction.function == nullptr) instruction.kind = Kind::convert;
  }
  return done[x->id].emplace(add(std::move(instruction)));
}

inline const void* CellProgram::execute(const Instruction& instruction, const Cells& cells, const void* const* places,
                                        void* own) const {
  const auto [a, b, c] = instruction.operands;
  switch (instruction.kind) {
    case Instruction::Kind::number:
      return instruction.numbers.data();
    case Instruction::Kind::state:
      return static_cast<const float*>(cells.states[a]) + cells.row * hidden_ + cells.first;
    case Instruction::Kind::gate:
      return cells.sums + static_cast<Index>(a) * padded_ + cells.first;
    case Instruction::Kind::map:
      instruction.function(std::array{places[a], places[b], places[c]}.data(), own, cells.count);
      return own;
    case Instruction::Kind::convert:
      convert(places[a], instruction.from, own, instruction.to, cells.count);
      return own;
    case Instruction::Kind::stream:
      break;
  }
  const Axes& axes = cells.axes[a];
  const Index bytes = instruction.to == DataType::boolean ? 1 : float_bytes;
  const Index stride = axes[2].stride;
  const std::byte* from = static_cast<const std::byte*>(cells.inputs[a]) +
                          (cells.step * axes[0].stride + cells.row * axes[1].stride + cells.first * stride) * bytes;
  if (stride == 1) return from;
  if (stride == 0 && bytes == 1) return std::memset(own, static_cast<int>(*from), cells.count);
  for (Index i = 0; i < cells.count; ++i) {
    std::memcpy(static_cast<std::byte*>(own) + i * bytes, from + i * stride * bytes, bytes == 1 ? 1 : sizeof(float));
  }
  return own;
}

void CellProgram::run(const Cells& cells, std::span<float* const> results, float* scratch) const {
  const void** places = reinterpret_cast<const void**>(scratch);
  float* own = scratch + places_floats_;
  for (std::size_t i = 0; i < instructions_.size(); ++i, own += stride_) {
    places[i] = execute(instructions_[i], cells, places, own);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::memmove(results[i], places[results_[i]], cells.count * float_bytes);
  }
}

}  // namespace propfan::cpu
