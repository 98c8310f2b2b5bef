// Activation functions. All are made of `exponential`, so they give the same bits on every CPU.
#pragma once

#include "floats.h"

namespace paceline {
namespace {

// factor * sigmoid(x), with no exponential of a positive number, which could overflow.
PACELINE_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  const Floats one = broadcast(1.0f), small = exponential(Floats{} - magnitude(x));
  return factor * if_less(x, Floats{}, small, one) / (one + small);
}

PACELINE_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats one = broadcast(1.0f), small = exponential(magnitude(x) * broadcast(-2.0f));
  return if_less(x, Floats{}, small - one, one - small) / (one + small);
}

PACELINE_INLINE Floats at_most(float limit, Floats x) {
  return if_less(broadcast(limit), x, broadcast(limit), x);
}

PACELINE_INLINE Floats activated(const Activation& activation, Floats x) {
  switch (activation.kind) {
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu: {
      // x (1 + tanh(u)) / 2 is x sigmoid(2 u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
      const Floats twice_u =
          x * multiply_add(x * x, broadcast(0.0713548163f), broadcast(1.59576912f));
      return times_sigmoid(x, twice_u);
    }
    case Activation::kClampedSwiglu:
      x = at_most(activation.limit, x);
      return times_sigmoid(x, x * broadcast(activation.alpha));
    case Activation::kSigmoid:
      return times_sigmoid(broadcast(1.0f), x);
    case Activation::kIdentity:
      break;
  }
  return x;
}

// `gate` has been through the activation.
PACELINE_INLINE Floats gated(const Activation& activation, Floats gate, Floats value) {
  if (activation.kind == Activation::kClampedSwiglu) {
    const Floats lowest = broadcast(-activation.limit);
    value = if_less(value, lowest, lowest, at_most(activation.limit, value)) + broadcast(1.0f);
  }
  return gate * value;
}

}  // namespace
}  // namespace paceline
