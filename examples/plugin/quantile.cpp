// A plugin with the operator example.Quantile: the quantile `q` of each row of a float32 tensor.
#include <propfan/custom_operator.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace {

double fraction(const propfan::OperatorAttributes& attributes) {
  const double q = attributes.contains("q") ? std::get<double>(attributes.at("q")) : 0.5;
  if (!(q >= 0 && q <= 1)) throw std::invalid_argument("q must be from 0 to 1");
  return q;
}

// A size of -1 is not known yet, and is passed on as it is.
std::vector<propfan::TensorType> shapes(const std::vector<propfan::TensorType>& inputs,
                                        const propfan::OperatorAttributes& attributes) {
  fraction(attributes);
  if (inputs.size() != 1 || inputs[0].type != propfan::DataType::float32 || inputs[0].shape.empty() ||
      inputs[0].shape.back() == 0) {
    throw std::invalid_argument("expected one float32 tensor with rows that are not empty");
  }
  propfan::TensorType output = inputs[0];
  output.shape.pop_back();
  return {output};
}

void compute(const propfan::OperatorCall& call) {
  const auto* x = static_cast<const float*>(call.inputs[0].data);
  auto* y = static_cast<float*>(call.outputs[0].data);
  const std::int64_t length = call.inputs[0].shape.back();
  const double place = fraction(call.attributes) * static_cast<double>(length - 1);
  const auto below = static_cast<std::int64_t>(place);
  std::vector<float> row;
  for (std::int64_t i = 0; i < propfan::element_count(call.outputs[0].shape); ++i) {
    row.assign(x + i * length, x + (i + 1) * length);
    if (std::ranges::any_of(row, [](float value) { return std::isnan(value); })) {
      y[i] = NAN;
      continue;
    }
    std::ranges::sort(row);
    y[i] = std::lerp(row[below], row[std::min(below + 1, length - 1)], static_cast<float>(place - std::floor(place)));
  }
}

}  // namespace

extern "C" void propfan_register_operators() {
  propfan::register_operator({.domain = "example", .name = "Quantile", .shapes = shapes, .cpu = compute, .cuda = {}});
}
