// RNN, GRU and LSTM. The inputs of all steps are multiplied at once, so a step is one product and element-wise work
// for each direction; both directions share one Loop.
#include <algorithm>
#include <cmath>
#include <functional>

#include "eval/evaluate.h"
#include "onnx/ops/codes.h"
#include "onnx/ops/microsoft.h"
#include "onnx/subgraphs.h"

namespace propfan::onnx {
namespace {

using Activation = std::function<Expr(Expr)>;

/// Hands out the values of `activation_alpha` or `activation_beta` to the functions that take one.
class Parameters {
 public:
  Parameters(Call& call, std::string_view name) : values_(call.reals(name)) {}
  double next(double fallback) { return used_ < values_.size() ? values_[used_++] : fallback; }

 private:
  std::vector<double> values_;
  std::size_t used_ = 0;
};

Activation make_activation(std::string name, Parameters& alphas, Parameters& betas) {
  std::ranges::transform(name, name.begin(), [](char letter) { return static_cast<char>(letter | 0x20); });
  if (name == "relu" || name == "tanh" || name == "sigmoid" || name == "softplus") {
    return [op = *ir::find_scalar(name)](Expr x) { return map(op, x); };
  }
  if (name == "softsign") return [](Expr x) { return x / (1 + map(Scalar::abs, x)); };
  if (name == "leakyrelu") return [a = alphas.next(0.01F)](Expr x) { return select(x < 0, x * a, x); };
  if (name == "elu") return [a = alphas.next(1)](Expr x) { return select(x < 0, map(Scalar::expm1, x) * a, x); };
  if (name == "thresholdedrelu") return [a = alphas.next(1)](Expr x) { return select(x > a, x, scalar_like(x, 0)); };
  if (name == "affine") return [a = alphas.next(1), b = betas.next(0)](Expr x) { return a * x + b; };
  if (name == "scaledtanh")
    return [a = alphas.next(1), b = betas.next(1)](Expr x) { return a * map(Scalar::tanh, b * x); };
  if (name == "hardsigmoid")
    return [a = alphas.next(0.2F), b = betas.next(0.5)](Expr x) { return clamp(a * x + b, 0, 1); };
  invalid("'{}' is not an activation that a recurrent layer can have", name);
}

/// What the steps of one direction read. States are [batch, hidden], and at least float32.
struct Direction {
  bool backwards = false;
  std::vector<Activation> activations;
  Expr inputs;        // [time, batch, gates * hidden]: the products of all steps, with the biases
  Quantised weights;  // [hidden, gates * hidden]; with no scale, the codes are the weights themselves
  Expr late_bias;     // of a GRU: [hidden], added before the reset gate applies; may be null
  Expr peepholes;     // of an LSTM: [3 * hidden]; may be null
  Exprs states;       // hidden, then for an LSTM the cell
};

struct Layer {
  int gates = 1;  // 1 for an RNN, 3 for a GRU, 4 for an LSTM
  std::optional<double> clip;
  bool linear_before_reset = false;
  bool input_forget = false;
  bool is_quantised = false;  // the weights are codes, and transposed
  Expr lengths;               // int64 [batch, 1]; may be null
  std::vector<Direction> directions;
};

Expr real_values(const Quantised& weights) { return weights.scale ? weights.decoded() : weights.codes; }

Exprs next_states(const Layer& layer, const Direction& direction, Expr input) {
  const Expr matrix = real_values(direction.weights);
  const Expr hidden = direction.states[0];
  const Dim& size = hidden.dim(1);
  const auto gates = [&](Expr x, int first, int count = 1) { return slice_axis(x, -1, first * size, count * size); };
  const auto project = [](Expr state, Expr weights) { return widen(matmul(cast(state, weights.element()), weights)); };
  const auto activate = [&](std::size_t which, Expr x) {
    return direction.activations[which](layer.clip ? clamp(x, -*layer.clip, *layer.clip) : x);
  };
  if (layer.gates == 1) return {activate(0, input + project(hidden, matrix))};

  if (layer.gates == 3) {
    const Expr recurrent = project(hidden, gates(matrix, 0, layer.linear_before_reset ? 3 : 2));
    const Expr update = activate(0, gates(input, 0) + gates(recurrent, 0));
    const Expr reset = activate(0, gates(input, 1) + gates(recurrent, 1));
    const Expr memory = !layer.linear_before_reset ? project(reset * hidden, gates(matrix, 2))
                        : direction.late_bias      ? reset * (gates(recurrent, 2) + direction.late_bias)
                                                   : reset * gates(recurrent, 2);
    return {(1 - update) * activate(1, gates(input, 2) + memory) + update * hidden};
  }

  const Expr sums = input + project(hidden, matrix);
  const auto open = [&](int gate, Expr cell) {
    const Expr sum = gates(sums, gate);
    return activate(0, direction.peepholes ? sum + gates(direction.peepholes, gate) * cell : sum);
  };
  const Expr old_cell = direction.states[1];
  const Expr admit = open(0, old_cell);
  const Expr keep = layer.input_forget ? 1 - admit : open(2, old_cell);
  const Expr cell = keep * old_cell + admit * activate(1, gates(sums, 3));
  return {open(1, cell) * direction.activations[2](cell), cell};
}

/// Advances the states of all directions, and gives the output of each. Beyond a sequence's length they stand still.
Exprs take_step(Layer& layer, Expr step) {
  Exprs outputs;
  for (Direction& direction : layer.directions) {
    const Expr time = direction.backwards ? dim_scalar(step.graph(), direction.inputs.dim(0) - 1) - step : step;
    const Exprs next = next_states(layer, direction, widen(gather(direction.inputs, time, 0)));
    const auto if_running = [&](Expr value, Expr otherwise) {
      return layer.lengths ? select(time < layer.lengths, value, otherwise) : value;
    };
    for (std::size_t index = 0; index < next.size(); ++index) {
      direction.states[index] = if_running(next[index], direction.states[index]);
    }
    outputs.push_back(cast(if_running(next[0], scalar_like(next[0], 0)), direction.inputs.element()));
  }
  return outputs;
}

std::vector<Expr*> states_of(Layer& layer) {
  std::vector<Expr*> states;
  for (Direction& direction : layer.directions) {
    for (Expr& state : direction.states) states.push_back(&state);
  }
  return states;
}

std::vector<Expr*> parameters_of(Layer& layer) {
  std::vector<Expr*> parameters{&layer.lengths};
  for (Direction& each : layer.directions) {
    parameters.insert(parameters.end(), {&each.inputs, &each.weights.codes, &each.weights.scale,
                                         &each.weights.zero_point, &each.late_bias, &each.peepholes});
  }
  return parameters;
}

Exprs get(const std::vector<Expr*>& places) {
  Exprs values;
  for (const Expr* place : places) values.push_back(*place);
  return values;
}

void set(const std::vector<Expr*>& places, const Exprs& values) {
  for (std::size_t index = 0; index < places.size(); ++index) *places[index] = values[index];
}

/// Leaves the last states in `layer`, and gives each direction's outputs [step, batch, hidden].
Exprs loop_over_steps(ir::Graph& graph, Layer& layer, const Dim& steps) {
  // Only constants are copied into the body, where a back end can pack them once.
  for (Expr* parameter : parameters_of(layer)) {
    if (const auto known = *parameter ? eval::constant_value(*parameter) : std::nullopt)
      *parameter = constant(graph, *known);
  }
  const auto body = [&](Expr step, const Exprs& states, const Exprs& parameters) {
    Layer inner = layer;
    set(states_of(inner), states);
    set(parameters_of(inner), parameters);
    const Exprs outputs = take_step(inner, step);
    return LoopStep{.carried = get(states_of(inner)), .items = outputs};
  };
  const Exprs results =
      build_loop(graph, dim_scalar(graph, steps), {}, get(states_of(layer)), get(parameters_of(layer)), body);
  set(states_of(layer), results);
  return {results.end() - std::ssize(layer.directions), results.end()};
}

/// The same without a Loop, which lets a decoder's single step fuse with what is around it.
Exprs unroll_steps(ir::Graph& graph, Layer& layer, std::int64_t steps) {
  std::vector<Exprs> by_direction(layer.directions.size());
  for (std::int64_t step = 0; step < steps; ++step) {
    const Exprs outputs = take_step(layer, dim_scalar(graph, step));
    for (std::size_t index = 0; index < outputs.size(); ++index) by_direction[index].push_back(outputs[index]);
  }
  Exprs stacked;
  for (const Exprs& outputs : by_direction) stacked.push_back(stack(outputs, 0));
  return stacked;
}

void read_activations(Call& call, Layer& layer, const std::vector<std::string>& defaults) {
  const std::vector<std::string> names = call.texts("activations");
  const std::size_t needed = defaults.size() * layer.directions.size();
  if (!names.empty() && names.size() < needed) invalid("there are {} activations; expected {}", names.size(), needed);
  Parameters alphas(call, "activation_alpha");
  Parameters betas(call, "activation_beta");
  for (std::size_t index = 0; index < needed; ++index) {
    const std::string& name = names.empty() ? defaults[index % defaults.size()] : names[index];
    layer.directions[index / defaults.size()].activations.push_back(make_activation(name, alphas, betas));
  }
}

/// Reads the weights and first states of one direction; `x` is [time, batch, features].
void read_direction(Call& call, Layer& layer, std::int64_t index, Expr x, bool batch_first) {
  Direction& direction = layer.directions[index];
  const Dim count = std::ssize(layer.directions);
  const Dim& batch = x.dim(1);
  const Dim size = call.has("hidden_size") ? Dim(positive_integer(call, "hidden_size"))
                                           : call.input(2, 3).dim(layer.is_quantised ? 1 : 2);
  const Dim width = layer.gates * size;
  const auto read = [&](std::size_t input, const Dims& shape, std::string_view name) {
    return take(with_shape(call, call.input(input), joined({count}, shape), name), 0, index);
  };
  const auto matrix = [&](std::size_t input, const Dim& depth, std::string_view name, std::size_t scale) -> Quantised {
    if (!layer.is_quantised) return {.codes = transpose(read(input, {width, depth}, name), {1, 0})};
    const auto by_column = [&](std::size_t which) {
      return read(which, call.input(which).rank() == 1 ? Dims{} : Dims{width}, "a scale or zero point");
    };
    return {read(input, {depth, width}, name), by_column(scale), by_column(scale + 1)};
  };
  direction.inputs = matmul(x, real_values(matrix(1, x.dim(2), "W", 8)));
  // Each step decodes these, so that an engine file keeps the codes. That is folded when the engine is loaded.
  direction.weights = matrix(2, size, "R", 10);
  if (call.has_input(3)) {
    const Expr biases = read(3, {2 * width}, "B");
    Expr recurrent = slice_axis(biases, 0, width, width);
    if (layer.linear_before_reset) {
      direction.late_bias = widen(slice_axis(recurrent, 0, 2 * size, size));
      recurrent = pad(slice_axis(recurrent, 0, 0, 2 * size), {0}, {size});
    }
    direction.inputs = direction.inputs + (slice_axis(biases, 0, 0, width) + recurrent);
  }
  if (call.has_input(7)) direction.peepholes = widen(read(7, {3 * size}, "P"));
  for (std::size_t input = 5; input < (layer.gates == 4 ? 7 : 6); ++input) {
    const char* name = input == 5 ? "initial_h" : "initial_c";
    const Expr state = !call.has_input(input) ? broadcast_to(scalar_like(x, 0), {batch, size})
                       : batch_first ? take(with_shape(call, call.input(input), {batch, count, size}, name), 1, index)
                                     : read(input, {batch, size}, name);
    direction.states.push_back(widen(state));
  }
}

Exprs recurrent(Call& call, int gates, const std::vector<std::string>& default_activations, bool is_quantised = false) {
  const bool batch_first = call.flag("layout");
  Expr x = batch_first ? transpose(call.input(0, 3), {1, 0, 2}) : call.input(0, 3);
  // ONNX Runtime also rounds the state at each step, by the range of whichever sequences share a thread. We do not.
  if (is_quantised) x = quantise_to_range(x).decoded();
  Layer layer{.gates = gates,
              .clip = call.has("clip") ? std::optional(call.real("clip")) : std::nullopt,
              .linear_before_reset = gates == 3 && call.flag("linear_before_reset"),
              .input_forget = gates == 4 && call.flag("input_forget"),
              .is_quantised = is_quantised};
  call.ignore("output_sequence");
  const std::string way = call.choice("direction", {"forward", "reverse", "bidirectional"});
  layer.directions.resize(way == "bidirectional" ? 2 : 1);
  layer.directions.back().backwards = way != "forward";
  read_activations(call, layer, default_activations);
  for (std::int64_t index = 0; index < std::ssize(layer.directions); ++index) {
    read_direction(call, layer, index, x, batch_first);
  }
  if (call.has_input(4)) {
    const Expr lengths = cast(with_shape(call, call.input(4), {x.dim(1)}, "sequence_lens"), DataType::int64);
    layer.lengths = unsqueeze(lengths, 1);
  }

  constexpr std::int64_t most_unrolled = 4;
  const Dim& steps = x.dim(0);
  Exprs outputs = steps.lower() > 0 && steps.is_constant() && steps.constant() <= most_unrolled
                      ? unroll_steps(call.graph(), layer, steps.constant())
                      : loop_over_steps(call.graph(), layer, steps);
  if (way != "forward") outputs.back() = reverse(outputs.back(), 0);
  Exprs results{batch_first ? transpose(stack(outputs, 1), {2, 0, 1, 3}) : stack(outputs, 1)};
  for (std::size_t index = 0; index < layer.directions[0].states.size(); ++index) {
    Exprs states;
    for (const Direction& direction : layer.directions) {
      const Expr last = cast(direction.states[index], x.element());
      // ONNX does not say what an empty sequence ends in, and ONNX Runtime gives zeros.
      states.push_back(layer.lengths ? select(layer.lengths > 0, last, scalar_like(last, 0)) : last);
    }
    results.push_back(stack(states, batch_first ? 1 : 0));
  }
  return results;
}

Exprs quantised_lstm(Call& call) { return recurrent(call, 4, {"Sigmoid", "Tanh", "Tanh"}, true); }

const Family family("Recurrent layers", [](Registry& registry) {
  registry.add("GRU", 3, [](Call& call) { return recurrent(call, 3, {"Sigmoid", "Tanh"}); });
  registry.add("LSTM", 1, [](Call& call) { return recurrent(call, 4, {"Sigmoid", "Tanh", "Tanh"}); });
  registry.add("RNN", 1, [](Call& call) { return recurrent(call, 1, {"Tanh"}); });
  registry.add("com.microsoft.DynamicQuantizeLSTM", 1, with_inputs<12, quantised_lstm>).note =
      "the hidden state is not rounded to 8 bits";
});

}  // namespace
}  // namespace propfan::onnx
