// Activation functions. None calls the system's maths, so they give the same bits on every CPU.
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

// x P(x), where P is the normal distribution's, to within 1.1e-6. That is max(x, 0) - |x| P(-|x|),
// and the 16th root of that tail is so smooth that a short polynomial fits it.
PACELINE_INLINE Floats exact_gelu(Floats x) {
  const Floats negative = greater(Floats{} - magnitude(x), broadcast(-5.5f));
  Floats tail = multiply_add(broadcast(4.42705532e-5f), negative, broadcast(6.82927785e-4f));
  tail = multiply_add(tail, negative, broadcast(1.37145189e-3f));
  tail = multiply_add(tail, negative, broadcast(-1.77958924e-2f));
  tail = multiply_add(tail, negative, broadcast(4.77659777e-2f));
  tail = multiply_add(tail, negative, broadcast(0.957603633f));
  PACELINE_UNROLL
  for (int squarings = 0; squarings < 4; ++squarings) tail = tail * tail;
  return multiply_add(negative, tail, greater(Floats{}, x));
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
    case Activation::kExactGelu:
      return exact_gelu(x);
    case Activation::kRelu:
      return greater(Floats{}, x);
    case Activation::kTanh:
      return hyperbolic_tangent(x);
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
