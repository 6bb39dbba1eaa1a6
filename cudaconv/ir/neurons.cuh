// The formula of every neuron, which both backends compile. To add one, name it in Function and give it a
// Formula.
//
// V is a number, or on the CPU a vector of them. It converts from float and has + - * /, and
//   if_less(a, b, yes, no)   if_equal(a, b, yes, no)   positive_part(x)   root(x)   power(x, exponent)
//   exp(x)   log(x)   log_of_one_plus(x)   tanh(x)   logistic(x)   normal(x).below and .density
//   stored_like(s, a), which rounds `a` as `s` was rounded
// Each comparison is written so that NaN gets through, and divergence shows in the cost.
#pragma once

#include "cudaconv/ir/enum.cuh"

namespace cudaconv {

CUDACONV_ENUM(Function, logistic, relu, brelu, softrelu, abs, square, sqrt, tanh, linear, lab, gelu, silu,
              log, drelu, hardswish, hardsigmoid, leakyrelu)

// What `gradient` is given as `s`, beside the gradient `g` at the output.
enum class Saved : unsigned char { input, output };

template <Saved kSaved, int kInstructions = 16>
struct Needs {
  static constexpr Saved saved = kSaved;
  static constexpr int instructions = kInstructions;  // roughly, for eight values on a GPU
};

// `a` and `b` are the Neuron's parameters. A gradient of 0 stays 0 even where the slope is infinite, so
// dropout after `sqrt` is safe.
template <Function, class V = float>
struct Formula;

template <class V>
struct Formula<Function::logistic, V> : Needs<Saved::output> {
  static V value(V x, float, float) { return logistic(x); }
  static V gradient(V g, V s, float, float) { return g * s * (1 - s); }
};

template <class V>
struct Formula<Function::relu, V> : Needs<Saved::output> {
  static V value(V x, float, float) { return positive_part(x); }
  static V gradient(V g, V s, float, float) { return if_less(0, s, g, 0); }
};

template <class V>
struct Formula<Function::brelu, V> : Needs<Saved::output> {
  static V value(V x, float a, float) { return if_less(a, x, a, positive_part(x)); }
  static V gradient(V g, V s, float a, float) {
    return if_less(0, s, if_less(s, stored_like(s, a), g, 0), 0);
  }
};

template <class V>
struct Formula<Function::softrelu, V> : Needs<Saved::input> {
  static constexpr float kKnee = 4;
  static V value(V x, float, float) { return if_less(kKnee, x, x, log_of_one_plus(exp(x))); }
  static V gradient(V g, V s, float, float) { return if_less(kKnee, s, g, g * logistic(s)); }
};

template <class V>
struct Formula<Function::abs, V> : Needs<Saved::input> {
  static V value(V x, float, float) { return if_less(x, 0, -1 * x, x); }
  static V gradient(V g, V s, float, float) { return if_less(0, s, g, -1 * g); }
};

template <class V>
struct Formula<Function::square, V> : Needs<Saved::input> {
  static V value(V x, float, float) { return x * x; }
  static V gradient(V g, V s, float, float) { return 2 * g * s; }
};

template <class V>
struct Formula<Function::sqrt, V> : Needs<Saved::output> {
  static V value(V x, float, float) { return root(x); }
  static V gradient(V g, V s, float, float) { return if_equal(g, 0, 0, g / (2 * s)); }
};

template <class V>
struct Formula<Function::tanh, V> : Needs<Saved::output> {
  static V value(V x, float a, float b) { return a * tanh(b * x); }
  static V gradient(V g, V s, float a, float b) { return g * b * (a - s) * (1 + s * (a == 0 ? 0 : 1 / a)); }
};

template <class V>
struct Formula<Function::linear, V> : Needs<Saved::output> {
  static V value(V x, float a, float b) { return b == 0 ? a * x : a * x + b; }
  static V gradient(V g, V, float a, float) { return a * g; }
};

// The CIELAB curve, a power above the knee and a line below it, plus a.
template <class V>
struct Formula<Function::lab, V> : Needs<Saved::input> {
  static constexpr float kKnee = 0.0088564517F;
  static constexpr float kExponent = 0.3333F;
  static constexpr float kSlope = 7.787037F;
  static V value(V x, float a, float) {
    return if_less(kKnee, x, power(x, kExponent), kSlope * x + 0.13793103F) + a;
  }
  static V gradient(V g, V s, float, float) {
    return g * if_less(kKnee, s, kExponent * power(s, kExponent - 1), kSlope);
  }
};

template <class V>
struct Formula<Function::gelu, V> : Needs<Saved::input, 300> {
  static V value(V x, float, float) { return x * normal(x).below; }
  static V gradient(V g, V s, float, float) {
    const auto at = normal(s);
    return g * (at.below + s * at.density);
  }
};

template <class V>
struct Formula<Function::silu, V> : Needs<Saved::input, 300> {
  static V value(V x, float, float) { return x * logistic(x); }
  static V gradient(V g, V s, float, float) {
    const V gate = logistic(s);
    return g * gate * (1 + s * (1 - gate));
  }
};

template <class V>
struct Formula<Function::log, V> : Needs<Saved::input, 300> {
  static V value(V x, float a, float) { return log(a + x); }
  static V gradient(V g, V s, float a, float) { return if_equal(g, 0, 0, g / (a + s)); }
};

template <class V>
struct Formula<Function::drelu, V> : Needs<Saved::input, 300> {
  static V value(V x, float a, float) { return x - a * tanh(x / a); }
  static V gradient(V g, V s, float a, float) {
    const V slope_root = tanh(s / a);
    return g * slope_root * slope_root;
  }
};

template <class V>
struct Formula<Function::hardswish, V> : Needs<Saved::input, 48> {
  static V value(V x, float, float) { return if_less(3, x, x, x * positive_part(x + 3) * (1.0F / 6)); }
  static V gradient(V g, V s, float, float) {
    return if_less(-3, s, if_less(s, 3, g * (s * (1.0F / 3) + 0.5F), g), 0);
  }
};

template <class V>
struct Formula<Function::hardsigmoid, V> : Needs<Saved::input, 32> {
  static V value(V x, float, float) { return if_less(3, x, 1, positive_part(x + 3) * (1.0F / 6)); }
  static V gradient(V g, V s, float, float) { return if_less(-3, s, if_less(s, 3, g * (1.0F / 6), 0), 0); }
};

template <class V>
struct Formula<Function::leakyrelu, V> : Needs<Saved::input> {
  static V value(V x, float a, float) { return if_less(x, 0, a * x, x); }
  static V gradient(V g, V s, float a, float) { return if_less(0, s, g, a * g); }
};

}  // namespace cudaconv
