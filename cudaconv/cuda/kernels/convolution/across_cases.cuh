// Local layers and large fully connected ones. No weight is used twice within a case, so the products run
// across the minibatch instead, one for each position.
// Needs: bf16 tiles laid out across cases, where each operand matrix is one 128-byte line. Operands go
// straight from global memory to registers, since nothing in a block would read them again.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/cuda/kernels/common/fragments.cuh"
#include "cudaconv/cuda/kernels/update/update.cuh"

namespace cudaconv::kernels {

// A lane's part of the matrices of T at one pixel, from a case and a plane on. They lie at fixed distances,
// so one address serves them all.
template <class T>
struct Matrices {
  const char* first;
  int cases_left;
  int planes_left;

  template <class B>
  CUDACONV_INLINE Matrices(const B& block, int item, int plane, int pixel, bool exist)
      : first(opaque(T::address(
            block, Spot{item + over(lane_index(), 4), plane, pixel, modulo(lane_index(), 4) * 2}))),
        cases_left(exist ? block.arguments.cases - item - over(lane_index(), 4) : 0),
        planes_left(T::planes - plane) {}

  // Zeros beyond the last case or plane. `Whole` promises that the plane exists.
  template <bool Whole>
  [[nodiscard]] CUDACONV_INLINE Word load(int later_cases, int later_planes) const {
    return load_if(later_cases < cases_left && (Whole || later_planes < planes_left),
                   first + later_cases * T::case_stride + later_planes * T::unit_stride);
  }
};

// Along one axis, the `count` pairs of a tap and a place in the operand that bear on one place of the result.
template <class A, int Extent, bool Backward>
struct Reach {
  static constexpr int count = Backward ? least(ceil_div(A::size, A::stride), Extent) : A::size;

  int tap;
  int from;
  bool valid;

  CUDACONV_INLINE Reach(int place, int index)
      : tap(index),
        from(Backward ? least(floor_div(place - A::start, A::stride), Extent - 1) - index
                      : A::input(place, index)) {
    if constexpr (Backward) tap = place - A::input(from, 0);
    valid = tap < A::size && inside(from, Extent);
  }
};

// Forward, or (S::backward) the gradient at the input. S::ways warps share the reduction for one pixel,
// 16 S::case_sets cases and S::planes planes. The first weights are asked for before `wait_for_input`.
template <class S, class B, class F>
CUDACONV_INLINE void multiply_across(const B& block, F wait_for_input) {
  using In = typename S::In;
  using Shape = typename S::Shape;
  using P = Product<S>;
  using Y = Reach<typename S::Y, In::height, S::backward>;
  using X = Reach<typename S::X, In::width, S::backward>;
  constexpr int sets = S::case_sets;
  constexpr int planes = S::planes;
  constexpr int case_blocks = ceil_div(B::minibatch, 16 * sets);
  constexpr int plane_blocks = ceil_div(Shape::planes, planes);
  constexpr int steps = Y::count * X::count * P::pairs;
  constexpr int in_flight = least(S::steps_in_flight, ceil_div(steps, S::ways));

  const int cases = block.arguments.cases;
  const int task = block.item * (B::warps / S::ways) + over(warp_index(), S::ways);
  const int first_case = modulo(task, case_blocks) * 16 * sets;
  const int first_plane = modulo(over(task, case_blocks), plane_blocks) * planes;
  const int pixel = over(task, case_blocks * plane_blocks);
  const int group = P::group_of(first_plane);
  const bool active = pixel < Shape::pixels && first_case < cases;
  float sums[sets * planes][4] = {};
  const int way = modulo(warp_index(), S::ways);

  struct Step {
    int pair;
    int tap;
    int from;
    bool valid;
  };
  const auto step_at = [&](int step) {
    const Y y(over(pixel, Shape::width), over(step, P::pairs * X::count));
    const X x(modulo(pixel, Shape::width), modulo(over(step, P::pairs), X::count));
    const bool valid = step < steps && y.valid && x.valid;
    return Step{modulo(step, P::pairs), y.tap * S::X::size + x.tap, valid ? y.from * In::width + x.from : 0,
                valid};
  };

  if (!active || way >= steps) wait_for_input();
#pragma unroll 1
  for (int first = way; active && first < steps; first += in_flight * S::ways) {
    Words<4> inputs[in_flight][sets];
    Word operands[in_flight][planes][2];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const Step step = step_at(first + i * S::ways);
      const long long position = !S::local ? 0 : S::backward ? step.from : pixel;
      const char* weights =
          opaque(S::Weights::base(block) + (position * P::taps + step.tap) * P::Packed::tap_bytes +
                 (P::matrix(group, first_plane, step.pair, 0) + lane_index() * 4));
#pragma unroll
      for (int m = 0; m < 2 * planes; ++m) {
        const bool exists = Shape::planes % planes == 0 || first_plane + m / 2 < Shape::planes;
        operands[i][m / 2][m % 2] = load_if(step.valid && exists, weights + P::matrix(0, m / 2, 0, m % 2));
      }
    }
    if (first == way) wait_for_input();
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const Step step = step_at(first + i * S::ways);
      const Matrices<In> matrices(block, first_case, P::input_plane(group, step.pair, 0), step.from,
                                  step.valid);
#pragma unroll
      for (int m = 0; m < 4 * sets; ++m)
        inputs[i][m / 4].at[m % 4] =
            matrices.template load<In::planes % 2 == 0>(m / 4 * 16 + m % 2 * 8, m % 4 / 2);
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
#pragma unroll
      for (int n = 0; n < planes; ++n) {
        const Word low = P::ready(operands[i][n][0]);
        const Word high = P::ready(operands[i][n][1]);
#pragma unroll
        for (int set = 0; set < sets; ++set) multiply_add(sums[set * planes + n], inputs[i][set], low, high);
      }
    }
  }

  constexpr int own = ceil_div(sets * planes, S::ways);
  float totals[own][4];
  share_over_warps<S::ways>(active, sums, totals);
  if (!active) return;
  Spot at[2 * own];
  float values[2 * own][2];
#pragma unroll
  for (int m = 0; m < 2 * own; ++m) {
    const int fragment = way + m / 2 * S::ways;
    const int n = modulo(fragment, planes);
    const int item = first_case + over(fragment, planes) * 16 + m % 2 * 8 + over(lane_index(), 4);
    at[m] = Spot{least(item, cases - 1), P::template plane_at<planes>(first_plane, n), pixel,
                 modulo(lane_index(), 4) * 2,
                 fragment < sets * planes && item < cases && first_plane + n < Shape::planes};
    values[m][0] = totals[m / 2][m % 2 * 2];
    values[m][1] = totals[m / 2][m % 2 * 2 + 1];
  }
  S::Epilogue::apply(block, at, values);
}

// On S::blocks blocks. A warp takes one tap at one position, 16 S::channel_sets channels and S::planes
// planes of filters, over one of S::splits shares of the cases. With S::biased it sums the gradient too.
// With S::updates its sums are the whole gradient, and go straight into the weights.
template <class S, class B>
CUDACONV_INLINE void weight_gradient_across(const B& block, int own_block) {
  using In = typename S::In;
  using G = typename S::Gradient;
  using X = typename S::X;
  constexpr int sets = S::channel_sets;
  constexpr int planes = S::planes;
  constexpr int channels = S::channels / S::groups;
  constexpr int taps = S::Y::size * X::size;
  constexpr int channel_blocks = ceil_div(channels, 16 * sets);
  constexpr int plane_blocks = ceil_div(G::planes, planes);
  constexpr int tasks = G::pixels * taps * channel_blocks * plane_blocks;
  constexpr int in_flight = S::steps_in_flight;
  const int cases = block.arguments.cases;

#pragma unroll 1
  for (int task = own_block * B::warps + warp_index(); task < tasks * S::splits;
       task += S::blocks * B::warps) {
    const int first_plane = modulo(task, plane_blocks) * planes;
    const int first_channel = modulo(over(task, plane_blocks), channel_blocks) * 16 * sets;
    const int tap = modulo(over(task, plane_blocks * channel_blocks), taps);
    const int pixel = modulo(over(task, plane_blocks * channel_blocks * taps), G::pixels);
    const long long split = over(task, tasks);
    const int group = S::groups == 1 ? 0 : over(first_plane * 8, S::filters / S::groups);
    const int y = S::Y::input(over(pixel, G::width), over(tap, X::size));
    const int x = X::input(modulo(pixel, G::width), modulo(tap, X::size));
    const bool in_image = inside(y, In::height) && inside(x, In::width);
    const bool with_bias = S::biased && tap == 0 && first_channel == 0;
    float sums[sets][planes][4] = {};
    float totals[planes][4] = {};
    const int first_weight = ((pixel * taps + tap) * channels + first_channel) * S::filters;
    const int rows = channels % (16 * sets) == 0 ? 16 * sets : channels - first_channel;

#pragma unroll 1
    for (int first = static_cast<int>(split) * 16 * in_flight; (in_image || with_bias) && first < cases;
         first += S::splits * 16 * in_flight) {
      Words<4> inputs[in_flight][sets];
      Words<2> gradients[in_flight][planes];
      const Matrices<In> of_input(block, first, over(group * channels + first_channel, 8), y * In::width + x,
                                  in_image);
      const Matrices<G> of_gradient(block, first, first_plane, pixel, true);
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
#pragma unroll
        for (int m = 0; m < 4 * sets; ++m) {
          inputs[i][m / 4].at[m % 4] =
              of_input.template load<channels % (16 * sets) == 0>(i * 16 + m % 4 / 2 * 8, m / 4 * 2 + m % 2);
        }
#pragma unroll
        for (int m = 0; m < 2 * planes; ++m)
          gradients[i][m / 2].at[m % 2] =
              of_gradient.template load<G::planes % planes == 0>(i * 16 + m % 2 * 8, m / 2);
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
#pragma unroll
        for (int m = 0; m < sets * 4; ++m)
          inputs[i][m / 4].at[m % 4] = transpose_matrix(inputs[i][m / 4].at[m % 4]);
#pragma unroll
        for (int n = 0; n < planes; ++n) {
          const Word low = transpose_matrix(gradients[i][n].at[0]);
          const Word high = transpose_matrix(gradients[i][n].at[1]);
#pragma unroll
          for (int set = 0; set < sets; ++set) multiply_add(sums[set][n], inputs[i][set], low, high);
          if constexpr (S::biased) multiply_add(totals[n], Words<4>{{kOnes, kOnes, kOnes, kOnes}}, low, high);
        }
      }
    }

    const auto pair_of = [&](int strip, int n) { return &sums[strip / 2][n][strip % 2 * 2]; };
    if constexpr (S::updates) {
      update_rows<typename S::Update, 2 * sets, planes>(block, first_weight, rows, first_plane, pair_of);
    } else {
      float* partials = S::Partials::template as<float>(block) +
                        split * G::pixels * taps * channels * S::filters + first_weight;
#pragma unroll
      for (int m = 0; m < sets * 2; ++m)
        store_rows<S::filters, planes>(partials + m * 8 * S::filters, rows - m * 8, first_plane,
                                       [&](int n) { return pair_of(m, n); });
    }
    if constexpr (S::biased) {
      float* row = S::BiasPartials::template as<float>(block) + (split * G::pixels + pixel) * S::filters;
#pragma unroll
      for (int n = 0; n < planes; ++n) {
        if (with_bias && lane_index() < 4)
          store_filter_pair<S::filters>(row, (first_plane + n) * 8 + lane_index() * 2, totals[n]);
      }
    }
  }
}

}  // namespace cudaconv::kernels
