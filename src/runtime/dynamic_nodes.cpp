// Control flow, sizes that are read from data, host functions, and fragments that are lowered at run time.
#include "runtime/dynamic_nodes.h"

#include <algorithm>

#include "core/limits.h"
#include "core/types.h"
#include "eval/custom_operators.h"
#include "eval/host_ops.h"
#include "passes/precision/fragments.h"
#include "passes/precision/observe.h"

namespace propfan::runtime {
namespace {

constexpr std::size_t runner_limit = 64;

std::int64_t read_one(Slot& slot, Executor& executor, const char* what) {
  if (slot.kind != Value::Kind::tensor || element_count(slot.shape) != 1 || slot.type == DataType::string) {
    fail(ErrorCode::invalid_input, "the {} must be a tensor with one element, but its shape is {}", what,
         to_string(slot.shape));
  }
  std::int64_t number = 0;
  convert(executor.on_host(slot), slot.type, &number, DataType::int64, 1);
  return number;
}

/// The values that a Loop's iterations give for one stacked output.
class Stack {
 public:
  void push(Slot& item, Executor& executor) {
    if (item.kind != Value::Kind::tensor) fail(ErrorCode::invalid_input, "a scan output must be a tensor");
    if (count_ == 0) whole_.reset(item.type, item.shape);
    if (item.type != whole_.type || item.shape != whole_.shape) {
      fail(ErrorCode::invalid_input, "a scan output must keep its shape, but it was {} and is {} in iteration {}",
           to_string(whole_.shape), to_string(item.shape), count_);
    }
    const std::size_t bytes = item.bytes();
    if (item.type == DataType::string) {
      const auto* first = static_cast<const std::string*>(item.host.get());
      strings_.insert(strings_.end(), first, first + element_count(item.shape));
    } else if (bytes != 0) {
      if (count_ == capacity_) {
        capacity_ = std::max<std::size_t>(2 * capacity_, 4);
        std::shared_ptr<void> larger = executor.acquire(capacity_ * bytes);
        executor.copy(larger.get(), whole_.device.get(), count_ * bytes, Direction::within_device);
        whole_.device = std::move(larger);
      }
      executor.copy_out(item, static_cast<std::byte*>(whole_.device.get()) + count_ * bytes, false);
    }
    ++count_;
  }

  Slot finish() {
    whole_.shape.insert(whole_.shape.begin(), static_cast<std::int64_t>(count_));
    if (whole_.type == DataType::string) {
      const Tensor tensor(whole_.type, whole_.shape);
      std::ranges::move(strings_, tensor.data<std::string>());
      whole_.assign(tensor);
    }
    return std::move(whole_);
  }

 private:
  Slot whole_;  // with the shape of one item until `finish`
  std::size_t count_ = 0;
  std::size_t capacity_ = 0;
  std::vector<std::string> strings_;
};

/// The place that the operand `index` names in the sequence that is the first, or else `fallback`. It may be invalid.
std::int64_t read_place(std::span<Slot> inputs, std::size_t index, std::int64_t fallback, Executor& executor) {
  if (index >= inputs.size() || inputs[index].kind == Value::Kind::none) return fallback;
  const std::int64_t place = read_one(inputs[index], executor, "position");
  return place < 0 ? place + std::ssize(inputs[0].sequence) : place;
}

/// What a Loop's body does with a list, at a cost that does not grow with it. The rest, errors included, is left to the
/// host's functions, which copy the list.
bool run_on_shared_sequence(const std::string& function, std::span<Slot> inputs, Slot& result, Executor& executor) {
  if (inputs.empty() || inputs[0].kind != Value::Kind::sequence) return false;
  const Sequence& sequence = inputs[0].sequence;
  const std::int64_t count = std::ssize(sequence);
  if (function == "sequence_length") {
    result.assign(make_integers(DataType::int64, {}, {count}));
  } else if (function == "sequence_at") {
    const std::int64_t place = read_place(inputs, 1, count - 1, executor);
    if (place < 0 || place >= count) return false;
    result.assign(sequence.begin()[place]);
  } else if (function == "sequence_insert" && inputs.size() > 1 && inputs[1].kind == Value::Kind::tensor) {
    if (read_place(inputs, 2, count, executor) != count || !sequence.holds_only(inputs[1].type)) return false;
    result = inputs[0];
    result.sequence.push_back(executor.to_value(inputs[1], true).tensor());
  } else if (function == "sequence_erase" && count > 0 && read_place(inputs, 1, count - 1, executor) == count - 1) {
    result = inputs[0];
    result.sequence.pop_back();
  } else {
    return false;
  }
  return true;
}

/// What the lowering of a Deferred node depends on, for one of its inputs.
void append_to_key(std::string& key, const Tensor& tensor, bool is_static) {
  key += text("{}:{};", static_cast<int>(tensor.type()), tensor.shape().size());
  if (!is_static) return;
  key += to_string(tensor.shape()) + "=";
  if (tensor.type() != DataType::string) {
    key.append(tensor.data<char>(), tensor.bytes());
    return;
  }
  for (const std::string& item : std::span(tensor.data<std::string>(), tensor.size())) {
    key += text("{}:{}", item.size(), item);
  }
}

}  // namespace

DynamicNode::DynamicNode(const Program& program, const Phase& phase, Executor& executor)
    : inputs(phase.dynamic->inputs.size()),
      outputs(phase.dynamic->types.size()),
      program_(program),
      phase_(phase),
      node_(*phase.dynamic),
      executor_(executor) {
  for (const auto& routine : phase.routines) runners_.push_back(std::make_unique<Runner>(routine, executor));
}

void DynamicNode::run(std::span<std::int64_t> symbols) {
  const auto release = [](std::vector<Slot>& slots) { std::ranges::for_each(slots, &Slot::release); };
  try {
    switch (node_.op) {
      case ir::Op::ReadDims:
        read_dims(symbols);
        break;
      case ir::Op::If:
        call(*runners_.at(read_one(inputs[0], executor_, "condition") != 0 ? 0 : 1), 1);
        break;
      case ir::Op::Loop:
        run_loop(symbols);
        break;
      case ir::Op::Host:
        run_host();
        break;
      case ir::Op::Deferred:
        run_deferred();
        break;
      default:
        run_custom();
    }
    bind_outputs(symbols);
  } catch (const Error& error) {
    release(inputs);
    release(outputs);
    rethrow_within(error, ir::describe(node_));
  }
  release(inputs);
}

void DynamicNode::bind_outputs(std::span<std::int64_t> symbols) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    bind_symbols(node_.types[i], outputs[i].shape, symbols,
                 [&](int symbol) { return std::ranges::count(node_.symbols, symbol) != 0; });
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (fits(outputs[i], node_.types[i], symbols)) continue;
    fail(ErrorCode::invalid_input, "result {} {}", i, explain_misfit(outputs[i], node_.types[i]));
  }
}

void DynamicNode::read_dims(std::span<std::int64_t> symbols) {
  const Dims& defined = node_.attributes.dims("symbols");
  PROPFAN_ASSERT(element_count(inputs[0].shape) == std::ssize(defined));
  const auto* data = static_cast<const std::byte*>(executor_.on_host(inputs[0]));
  for (const Dim& symbol : defined) {
    std::int64_t number = 0;
    convert(data, inputs[0].type, &number, DataType::int64, 1);
    data += size_of(inputs[0].type);
    if ((number < 0 || number > limits::axis_size) && symbol.kind() == Dim::Kind::size) {
      fail(ErrorCode::invalid_input, "expected a size, which is {}, but got {}",
           number < 0 ? "not negative" : "at most 2^48", number);
    }
    symbols[symbol.symbol_number()] = number;
  }
}

void DynamicNode::run_host() {
  if (passes::is_observation(node_)) {
    outputs[0] = inputs[0];
    return executor_.observer(node_, executor_.to_value(inputs[1], false).tensor());
  }
  if (outputs.size() == 1 && run_on_shared_sequence(node_.attributes.text("name"), inputs, outputs[0], executor_))
    return;
  std::vector<Value> values;
  values.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    values.push_back(executor_.to_value(inputs[i], eval::moves_tensors_only(node_, i)));
  }
  const std::vector<Value> results = eval::run_host(node_, values);
  if (results.size() < outputs.size()) fail(ErrorCode::invalid_engine, "it states more results than it has");
  for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i].assign(results[i]);
}

void DynamicNode::run_custom() {
  const eval::BoundOperator& custom = *phase_.custom;
  const Device device = custom.on_gpu() ? executor_.memory_device() : Device::cpu();
  std::vector<TensorType> types;
  std::vector<TensorView> operands;
  for (Slot& input : inputs) {
    TensorView& view = operands.emplace_back();
    if (input.kind == Value::Kind::tensor) {
      if (custom.on_gpu() && input.type == DataType::string) fail(ErrorCode::unsupported, "a GPU cannot hold strings");
      view = {
          custom.on_gpu() ? executor_.on_device(input) : executor_.on_host(input), input.type, input.shape, {}, device};
    }
    types.push_back({view.type, view.shape});
  }
  std::vector<TensorView> results;
  for (const auto& [type, shape] : custom.shapes(types)) {
    Slot& output = outputs[results.size()];
    if (custom.on_gpu()) {
      if (type == DataType::string) fail(ErrorCode::unsupported, "a GPU cannot hold strings");
      output.reset(type, shape);
      output.device = executor_.acquire(output.bytes());
    } else {
      output.assign(Tensor(type, shape));
    }
    results.push_back({(custom.on_gpu() ? output.device : output.host).get(), type, shape, {}, device});
  }
  custom.run(std::move(operands), std::move(results), custom.on_gpu() ? executor_.work().custom_stream() : Stream{});
}

void DynamicNode::call(Runner& runner, std::size_t first) {
  const Releasing releasing(&runner);
  PROPFAN_ASSERT(runner.inputs.size() + first == inputs.size() && runner.outputs.size() == outputs.size());
  for (std::size_t i = first; i < inputs.size(); ++i) runner.inputs[i - first] = inputs[i];
  runner.bind();
  runner.run();
  outputs = runner.outputs;
}

void DynamicNode::run_deferred() {
  const ir::Ints& static_inputs = node_.attributes.ints("static_inputs");
  std::vector<Value> values;
  std::string key;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool is_static = std::ranges::count(static_inputs, static_cast<std::int64_t>(i)) != 0;
    const Value& value = values.emplace_back(executor_.to_value(inputs[i], !is_static));
    key += text("|{}", static_cast<int>(value.kind()));
    if (value.kind() == Value::Kind::tensor) append_to_key(key, value.tensor(), is_static);
    if (value.kind() != Value::Kind::sequence) continue;
    const std::span<const Tensor> items = value.sequence();
    for (const Tensor& item : is_static || items.empty() ? items : items.first(1)) append_to_key(key, item, is_static);
  }

  if (const auto* known = lowerings_.find(key)) return call(**known, 0);
  const auto routine = program_.lowering(phase_, key, [&] {
    ir::GraphPtr graph = passes::make_portable_fragment(*executor_.lower_deferred(node_, values), node_);
    std::vector<std::int64_t> symbols(graph->symbol_count(), 1);
    bind_inputs(*graph, inputs, symbols);
    return std::make_shared<const Routine>(std::move(graph), std::move(symbols), program_.target());
  });
  if (lowerings_.size() >= runner_limit) {
    executor_.synchronize();
    lowerings_.keep_newest(runner_limit / 2);
  }
  call(*lowerings_.add(key, std::make_unique<Runner>(routine, executor_)), 0);
}

void DynamicNode::run_loop(std::span<std::int64_t> symbols) {
  const auto given = [&](std::size_t i) { return inputs[i].kind != Value::Kind::none; };
  const std::int64_t trips =
      given(0) ? read_one(inputs[0], executor_, "trip count") : std::numeric_limits<std::int64_t>::max();
  bool going = !given(1) || read_one(inputs[1], executor_, "condition") != 0;
  const auto carried = static_cast<std::size_t>(node_.attributes.integer("carried"));

  Runner& body = *runners_.at(0);
  const Releasing releasing(&body);
  for (std::size_t i = 2; i < inputs.size(); ++i) std::swap(body.inputs.at(i - 1), inputs[i]);
  std::vector<Stack> stacks(outputs.size() - carried);
  std::int64_t iteration = 0;
  for (; going && iteration < trips; ++iteration) {
    // A tensor of its own, since the body may carry it on or put it in a sequence.
    body.inputs[0].assign(make_integers(DataType::int64, {}, {iteration}));
    body.bind();
    body.run();
    // After an overflow the run is lost, and a NaN could keep the condition true for ever.
    going = read_one(body.outputs[0], executor_, "condition") != 0 && !executor_.has_overflowed();
    for (std::size_t i = 0; i < stacks.size(); ++i) stacks[i].push(body.outputs[1 + carried + i], executor_);
    for (std::size_t i = 1; i <= carried; ++i) std::swap(body.inputs[i], body.outputs[i]);
    std::ranges::for_each(body.outputs, &Slot::release);
  }

  for (std::size_t i = 0; i < carried; ++i) outputs[i] = body.inputs[1 + i];
  if (iteration == 0) return give_empty_stacks(carried, symbols);
  for (std::size_t i = carried; i < outputs.size(); ++i) outputs[i] = stacks[i - carried].finish();
}

/// Their items have the sizes that the first iteration would give them, or 0 where only running it would tell.
void DynamicNode::give_empty_stacks(std::size_t first, std::span<std::int64_t> symbols) {
  Runner& body = *runners_.at(0);
  body.inputs[0].assign(make_integers(DataType::int64, {}, {0}));
  body.bind();
  for (const int symbol : node_.symbols) symbols[symbol] = 0;
  std::vector<int> bound;
  for (const ir::Port& port : node_.graphs[0]->inputs()) {
    for (const Dim& size : port.value.type().shape) size.collect_symbols(bound);
  }
  const auto is_known = [&](const Dim& size) {
    std::vector<int> needed;
    size.collect_symbols(needed);
    return std::ranges::all_of(needed, [&](int symbol) { return std::ranges::count(bound, symbol) != 0; });
  };
  for (std::size_t i = first; i < outputs.size(); ++i) {
    const ir::Type& type = node_.types[i];
    const Dims& item = node_.graphs[0]->outputs()[i + 1].value.shape();
    Shape shape = type.shape.empty() ? Shape{0} : evaluate(type.shape, symbols);
    shape[0] = 0;
    for (std::size_t axis = 1; axis < shape.size() && item.size() + 1 == shape.size(); ++axis) {
      const Dim& size = type.shape[axis];
      if (!size.is_symbol() || std::ranges::count(node_.symbols, size.symbol_number()) == 0) continue;
      if (!is_known(item[axis - 1])) continue;
      shape[axis] = std::clamp<std::int64_t>(item[axis - 1].evaluate(body.symbols()), 0, limits::axis_size);
    }
    outputs[i].reset(type.element == DataType::undefined ? DataType::float32 : type.element, shape);
  }
}

}  // namespace propfan::runtime
