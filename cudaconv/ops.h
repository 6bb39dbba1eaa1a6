// The ops that every layer lowers to. Each yields one tensor, and all but BatchNorm act on one case at a
// time.
//
// What flows backward is g = -dE/dy, as in the original, so updates are added. An op's "original index" of
// element (c, y, x) is (c * height + y) * width + x, however a backend lays the tensor out.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace cudaconv {

struct Shape {
  int channels = 1;
  int height = 1;
  int width = 1;

  [[nodiscard]] int pixels() const { return height * width; }
  [[nodiscard]] int size() const { return channels * height * width; }
  bool operator==(const Shape&) const = default;
};

using NodeId = int;
using ParamId = int;

// Along one axis, output o covers inputs [start + o * stride, start + o * stride + size).
struct Window {
  int size = 1;
  int stride = 1;
  int start = 0;  // minus the padding

  bool operator==(const Window&) const = default;
};

enum class Element : std::uint8_t { uint8, float32 };

// What a crop shows beyond the stored image. With `none` it may not reach there, `reflect` does not repeat
// the outermost pixel, and `zeros` are zeros of the output.
enum class Edge : std::uint8_t { none, reflect, zeros };

// Reads matrix `source` of the data batch, whose cases have shape `stored`. Cuts the node's shape out of it,
// mirrors that left to right if asked, and turns each value v into
//
//   ((v - mean - channel_mean + c * noise) / (1 + c) * scale / channel_deviation + b) * k
//
// The crop is central, rounding down, and c = b = 0 and k = 1, except as follows in training, where
// r = RandomSequence(seed, step, source, case) and u(i) = r.uniform(i):
//
//   random_crop       top = r.below(0, slack_y + 2 * padding + 1) - padding; left likewise, by draw 1
//   random_mirror     mirrors if r.below(2, 2) == 1
//   alternate_mirror  instead mirrors if the Pass's epoch plus a draw that stays with the case is odd:
//                     RandomSequence(seed, batch_number, source, its number in the batch).below(3, 2)
//   cutout            zeroes a square of that side, clipped; its top is r.below(4, height) - cutout / 2,
//                     and its left comes likewise from draw 5
//   brightness        b = brightness * (2 * u(6) - 1)
//   contrast          k = 1 + contrast * (2 * u(7) - 1)
//   colour_noise      is c, and noise = colour_axes * n, for three normal draws
//                     n[j] = sqrt(-2 ln(1 - u(8 + 2j))) * cos(2 pi u(9 + 2j))
//
// A pass's View overrides crop and mirror, where `follows_view`.
struct Input {
  int source = 0;
  Element element = Element::float32;
  Shape stored;
  std::vector<float> mean;  // by the output's original index, or empty
  float scale = 1;
  bool random_crop = false;
  bool random_mirror = false;
  bool follows_view = false;
  bool alternate_mirror = false;
  Edge edge = Edge::none;
  int padding = 0;
  int cutout = 0;
  float brightness = 0;
  float contrast = 0;
  std::vector<float> channel_means;  // this and the next have a value for each channel, or are both empty
  std::vector<float> channel_deviations;
  float colour_noise = 0;
  std::vector<float> colour_axes;  // [channel][3]

  // How far a crop may reach beyond an axis of the stored image.
  [[nodiscard]] int reach(int extent) const { return edge == Edge::none ? 0 : extent - 1; }
};

// Cross-correlation over an image that is zero outside; the node's shape gives the filters and positions.
// Filter f reads the channels of group f / (filters / groups). `local` has other weights at each position.
// A fully connected layer is a window that covers its whole input.
// Its Param is {local ? output pixels : 1, input channels / groups, y.size * x.size, filters}.
struct Conv {
  ParamId weights = 0;
  Window y;
  Window x;
  int groups = 1;
  bool local = false;
  float gradient_scale = 1;  // this use's learning rate over that of the weights' owner
};

// Its Param is {1, channels, 1, 1} for a bias per channel, or {1, channels, pixels, 1} for one per element.
struct Bias {
  ParamId biases = 0;
};

enum class Function : std::uint8_t {
  logistic,
  relu,
  brelu,  // min(a, max(0, x))
  softrelu,
  abs,
  square,
  sqrt,
  tanh,    // a * tanh(b * x)
  linear,  // a * x + b
  lab,     // the CIELAB curve h(x), plus a
  gelu,    // x times the standard normal distribution function at x
  silu,    // x * logistic(x)
  log,     // ln(a + x)
  drelu,   // x - a * tanh(x / a)
};

// For the others it follows from the output.
constexpr bool slope_needs_input(Function function) {
  return function == Function::softrelu || function == Function::abs || function == Function::square ||
         function >= Function::lab;
}

// A gradient of 0 stays 0 even where the slope is infinite, so dropout after `sqrt` is safe.
struct Neuron {
  Function function = Function::relu;
  float a = 0;
  float b = 0;
};

// Training keeps an element, unscaled, where
// RandomSequence(seed, step, stream, case).uniform(original index) >= probability.
// Testing multiplies by 1 - probability. Streams below 2^16 belong to Input, and the last to shuffling.
struct Dropout {
  float probability = 0;
  std::uint32_t stream = 0;
};

// `maxabs` takes the signed value of largest magnitude, and of several the last in row order.
enum class Pooling : std::uint8_t { max, average, maxabs, sum };

// Windows are clipped to the image and none is empty. In float32 every tie for a maximum gets the whole
// gradient; in bf16, where rounding makes false ties, one of them does. With `maxabs` every pixel that
// equals the output does.
struct Pool {
  Pooling pooling = Pooling::max;
  Window y;
  Window x;
};

enum class Neighbours : std::uint8_t { pixels, channels, channel_blocks };

// y = x * (offset + scale * sum of u^2 over the neighbours)^-power. Inputs: x, and u if it is not x.
// The neighbours of i are [i - size / 2, i - size / 2 + size), clipped, or the block of `size` holding i.
struct Norm {
  Neighbours neighbours = Neighbours::channels;
  int size = 1;
  float scale = 0;
  float power = 0;
  float offset = 1;
};

// y = (x - mean) / sqrt(variance + epsilon) * scale + bias, by channel. Every Param is {1, channels, 1, 1}.
//
// Mode::test uses the running `mean` and `variance`, which are not trainable and belong to this node alone.
// The other modes use the mean and the biased variance of the minibatch's n = cases * pixels values, and the
// gradient passes through both. Only Mode::train moves the running ones, to keep * old + (1 - keep) * new,
// where the new variance is the biased one times n / max(1, n - 1). Profiling does not move them.
struct BatchNorm {
  ParamId mean = 0;
  ParamId variance = 0;
  std::optional<ParamId> scale;
  std::optional<ParamId> bias;
  float epsilon = 0;
  float keep = 0;
};

// A sparse matrix by rows: output o is the sum of weight[k] * input[index[k]], k in [first[o], first[o + 1]).
struct AxisMap {
  std::vector<int> first;
  std::vector<int> index;
  std::vector<float> weight;

  [[nodiscard]] AxisMap transposed(int inputs) const;
};

// A fixed linear map along each axis: blurring, subsampling, resizing, colour spaces, picking channels.
struct Remap {
  AxisMap channels;
  AxisMap y;
  AxisMap x;
};

// The same elements by original index, in another shape.
struct Reshape {};

// The channels of all inputs in order. They have one height and one width.
struct Concat {};

// As many channels as the node has, from `first` on.
struct Slice {
  int first = 0;
};

// Resizes and crops square images, alike for all cases of a minibatch; zoom.cuh says how. It passes no
// gradient, so its input may depend on nothing trainable.
struct Zoom {
  float max_scale = 1;
  std::uint32_t stream = 0;  // as a Dropout's
};

// Inputs of one shape. One input may be listed twice.
struct Sum {
  std::vector<float> coefficients;
};

// Inputs of one shape. Every input that equals the maximum gets the whole gradient.
struct Maximum {};

// Over all elements of a case.
struct Softmax {};

// A cost's node has shape {values, 1, 1}. It feeds nothing, and `coefficient` scales only its gradient.
// Labels and targets get no gradient.

// Inputs: the label and the probabilities, in shape {classes, 1, 1}. Values: -ln p, and the error, with ties
// sharing the credit. A label out of range gives NaN values and no gradient.
//
// With smoothing s, the first value is -(1 - s) ln p less s times the mean of ln max(p_i, 2^-126).
// A `top_k` above 0 makes it the cost of dialect 2, whose p counts as at least 2^-126. Its third value is
// 1 - clamp((top_k - likelier classes) / classes as likely, 0, 1).
struct LogisticCost {
  float coefficient = 1;
  float smoothing = 0;
  int top_k = 0;
};

// The next two take targets t and predictions y, of one shape. Their logarithm is -50 at 0 and below, and a
// term of the gradient whose numerator is 0 is 0.

// Values: the sum of -t ln y, and the error, which is 1 - 1 / ties if any largest y has t > 0 and else 1.
struct CrossEntropyCost {
  float coefficient = 1;
};

// Values: the sum of -positive_weight * t ln y - (1 - t) ln(1 - y); the share of elements where [y > 0.5] is
// not t; and 1 less the mean t of the largest y. With `counts` that third gives way to [y > 0.5], t and their
// product for each element in turn, by original index.
struct BinaryCost {
  float coefficient = 1;
  float positive_weight = 1;
  bool counts = false;
};

template <class Cost>
concept CostWithTargets = std::same_as<Cost, LogisticCost> || std::same_as<Cost, CrossEntropyCost> ||
                          std::same_as<Cost, BinaryCost>;

// One value, the sum of squares.
struct SquareCost {
  float coefficient = 1;
};

using Op =
    std::variant<Input, Conv, Bias, Neuron, Dropout, Pool, Norm, BatchNorm, Remap, Reshape, Concat, Slice,
                 Zoom, Sum, Maximum, Softmax, LogisticCost, CrossEntropyCost, BinaryCost, SquareCost>;

}  // namespace cudaconv
