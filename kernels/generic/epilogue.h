// What becomes of a product's sums while they are still in the nearest cache.
#pragma once

#include "activations.h"

namespace paceline {
namespace {

void epilogue(const Product& product, int panel, int first_row, int rows, const float* sums) {
  const bool gating = product.epilogue == Epilogue::kGate;
  float* out = product.outputs + first_row * product.output_stride +
               (gating ? panel / 2 : panel) * size_t{kWidth};
  const Floats scale = broadcast(product.scale);
  const Floats bias = product.bias ? load(product.bias + panel * kWidth) : Floats{};
  const Activation activation = product.activation;
  const size_t stride = product.output_stride;
  const auto each_row = [&](auto result) PACELINE_LAMBDA {
    for (int r = 0; r < rows; ++r, out += stride) {
      store(out, result((load(sums + r * kWidth) + bias) * scale));
    }
  };
  if (product.epilogue == Epilogue::kStore) {
    each_row([&](Floats sum) PACELINE_LAMBDA { return sum; });
  } else if (product.epilogue == Epilogue::kAdd) {
    each_row([&](Floats sum) PACELINE_LAMBDA { return load(out) + sum; });
  } else if (panel % 2 == 0) {
    each_row([&](Floats gate) PACELINE_LAMBDA { return activated(activation, gate); });
  } else {
    each_row([&](Floats up) PACELINE_LAMBDA { return gated(activation, load(out), up); });
  }
}

}  // namespace
}  // namespace paceline
