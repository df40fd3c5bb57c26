// Interpolation as weighted Gathers of whole pixels.
#include "onnx/ops/interpolation.h"

namespace propfan::onnx {
namespace {

/// One pixel, or one choice along the axes so far.
struct Tap {
  Expr index;
  Expr weight;  // null for 1
  Expr inside;  // null where the border has a value of the image
};

Expr mirrored(Expr place, const Dim& size, bool at_centre) {
  const Expr period = dim_scalar(place.graph(), at_centre ? max(2 * size - 2, 1) : 2 * size, place.element());
  const Expr phase = map(Scalar::mod, place, period);
  return map(Scalar::min, phase, at_centre ? period - phase : period - 1 - phase);
}

std::vector<Tap> taps_along(Expr coordinate, const Dim& size, Filter filter, Border border) {
  const int count = filter == Filter::nearest ? 1 : filter == Filter::linear ? 2 : 4;
  const Expr base = map(filter == Filter::nearest ? Scalar::round : Scalar::floor, coordinate);
  std::vector<Tap> taps(count);
  int offset = filter == Filter::cubic ? -1 : 0;
  for (Tap& tap : taps) {
    Expr place = base + offset;
    if (filter != Filter::nearest) tap.weight = filter_weight(filter, map(Scalar::abs, coordinate - base - offset));
    if (border == Border::zeros) {
      tap.inside = map(Scalar::bit_and, place >= 0, place < dim_scalar(place.graph(), size, place.element()));
    } else if (border != Border::repeat) {
      place = mirrored(place, size, border == Border::mirror_at_centre);
    }
    tap.index = clamped_index(place, size);
    ++offset;
  }
  return taps;
}

Expr both(Scalar op, Expr a, Expr b) { return a ? map(op, a, b) : b; }

}  // namespace

Expr filter_weight(Filter filter, Expr distance, double sharpness) {
  if (filter == Filter::linear) return map(Scalar::relu, 1 - distance);
  const Expr near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1;
  const Expr far = sharpness * (distance - 1) * (distance - 2) * (distance - 2);
  return select(distance <= 1, near, select(distance < 2, far, scalar_like(distance, 0)));
}

Expr clamped_index(Expr coordinates, const Dim& size) {
  const Expr index = map(Scalar::max, cast(coordinates, DataType::int64), 0);
  return map(Scalar::min, index, dim_scalar(index.graph(), size - 1));
}

Exprs interpolation_terms(Expr images, Expr image, const Exprs& coordinates, Filter filter, Border border) {
  std::vector<Tap> pixels{{image, {}, {}}};
  for (int axis = 0; axis < std::ssize(coordinates); ++axis) {
    const Dim& size = images.dim(axis + 1);
    std::vector<Tap> longer;
    for (const Tap& tap : taps_along(coordinates[axis], size, filter, border)) {
      for (const Tap& pixel : pixels) {
        longer.push_back({pixel.index * dim_scalar(image.graph(), size) + tap.index,
                          both(Scalar::mul, pixel.weight, tap.weight),
                          both(Scalar::bit_and, pixel.inside, tap.inside)});
      }
    }
    pixels = std::move(longer);
  }
  Exprs terms;
  for (const Tap& pixel : pixels) {
    Expr term = gather(flatten_at(images, images.rank() - 1), pixel.index, 0);
    if (pixel.weight) term = cast(term, pixel.weight.element()) * unsqueeze(pixel.weight, -1);
    if (pixel.inside) term = select(unsqueeze(pixel.inside, -1), term, scalar_like(term, 0));
    terms.push_back(term);
  }
  return terms;
}

Taps linear_taps(Expr coordinates, Expr size, int axis) {
  const Expr offsets = iota_along(coordinates.graph(), 2, axis, coordinates.rank(), coordinates.element());
  const Expr base = map(Scalar::floor, coordinates);
  const Expr place = base + offsets;
  return {.rows = map(Scalar::min, map(Scalar::max, cast(place, DataType::int64), 0), size - 1),
          .weights = filter_weight(Filter::linear, map(Scalar::abs, coordinates - base - offsets)),
          .used = map(Scalar::bit_and, place >= 0, place < cast(size, place.element()))};
}

Expr reduce_taps(Expr table, const Taps& down, const Taps& across, int axes, std::string_view op) {
  const auto of_both = [&](Scalar how, Expr Taps::* part) {
    return map(how, unsqueeze(down.*part, -1), unsqueeze(across.*part, -1));
  };
  Expr terms = gather(table, down.rows + across.rows, 0);
  if (down.weights) terms = cast(terms, down.weights.element()) * of_both(Scalar::mul, &Taps::weights);
  terms = select(of_both(Scalar::bit_and, &Taps::used), terms, scalar_like(terms, 0));
  return reduce(terms, axis_range(terms.rank() - 1 - axes, terms.rank() - 1), op, false);
}

Expr combine(Scalar op, const Exprs& terms) {
  Expr result;
  for (const Expr term : terms) result = both(op, result, term);
  return result;
}

}  // namespace propfan::onnx
