// Turns a stored case into a data layer's output, as `Input` in ops.h defines it. The planner switches off
// what only training does, and whatever is off compiles to nothing.
#pragma once

#include "cudaconv/cuda/kernels/common/epilogue.cuh"
#include "cudaconv/ir/input.cuh"

namespace cudaconv::kernels {

template <DataType>
struct StoredAs;
template <>
struct StoredAs<DataType::uint8> {
  using Type = unsigned char;
};
template <>
struct StoredAs<DataType::float32> {
  using Type = float;
};

// Which pixels of the stored image a case shows.
template <class S>
class Crop {
 public:
  // `number` is the case's in its batch, before any shuffle.
  CUDACONV_INLINE Crop(const PassState& pass, const nvmatrix::RandomSequence& draws, long long number) {
    constexpr int slack_y = Stored::height - Shape::height;
    constexpr int slack_x = Stored::width - Shape::width;
    top_ = S::random_crop ? offset(draws, 0, slack_y) : slack_y / 2;
    left_ = S::random_crop ? offset(draws, 1, slack_x) : slack_x / 2;
    if constexpr (S::alternate_mirror) {
      const nvmatrix::RandomSequence own(pass.seed, pass.batch_number, S::source,
                                         static_cast<unsigned>(number));
      mirror_ = ((own.below(3, 2) + pass.epoch) & 1U) == 1;
    } else {
      mirror_ = S::random_mirror && draws.below(2, 2) == 1;
    }
    if (S::follows_view && pass.has_view != 0) {
      top_ = pass.view_top;
      left_ = pass.view_left;
      mirror_ = pass.view_mirror != 0;
    }
    if constexpr (S::cutout > 0) {
      cut_top_ = static_cast<int>(draws.below(4, Shape::height)) - S::cutout / 2;
      cut_left_ = static_cast<int>(draws.below(5, Shape::width)) - S::cutout / 2;
    }
  }

  [[nodiscard]] CUDACONV_INLINE int stored_pixel(int y, int x) const {
    return folded(top_ + y, Stored::height) * Stored::width + folded(column(x), Stored::width);
  }

  [[nodiscard]] CUDACONV_INLINE bool is_blank(int y, int x) const {
    if (S::edge == Edge::zeros && !(inside(top_ + y, Stored::height) && inside(column(x), Stored::width)))
      return true;
    return S::cutout > 0 && inside(y - cut_top_, S::cutout) && inside(x - cut_left_, S::cutout);
  }

 private:
  using Shape = typename S::Image;
  using Stored = typename S::Stored;

  CUDACONV_INLINE static int offset(const nvmatrix::RandomSequence& draws, unsigned index, int slack) {
    return static_cast<int>(draws.below(index, slack + 2 * S::padding + 1)) - S::padding;
  }

  // Blank pixels are read too, from anywhere inside, so that no load hangs on a branch.
  CUDACONV_INLINE static int folded(int i, int extent) {
    switch (S::edge) {
      case Edge::reflect:
        return least(most(i, -i), 2 * (extent - 1) - i);
      case Edge::zeros:
        return clamped(i, extent);
      case Edge::none:
        break;
    }
    return i;
  }

  [[nodiscard]] CUDACONV_INLINE int column(int x) const {
    return left_ + (mirror_ ? Shape::width - 1 - x : x);
  }

  int top_;
  int left_;
  bool mirror_;
  int cut_top_ = 0;
  int cut_left_ = 0;
};

// Everything that changes a case's colours comes to (value + shift) * factor, for each channel of a plane.
template <class S>
struct Tint {
  float shift[8];
  float factor[8];

  // S::Channels has a row for each channel: the mean, scale / deviation, and its part in three colour axes.
  template <class B>
  CUDACONV_INLINE void set(const B& block, const nvmatrix::RandomSequence& draws, int first_channel) {
    float normal[3] = {};
    if constexpr (S::colour_noise > 0) {
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        normal[k] = square_root(-2 * logarithm(1 - draws.uniform(8 + 2 * k))) *
                    cosine_of_turns(draws.uniform(9 + 2 * k));
      }
    }
    const float brightness = S::brightness > 0 ? S::brightness * (2 * draws.uniform(6) - 1) : 0.0F;
    const float contrast = S::contrast > 0 ? 1 + S::contrast * (2 * draws.uniform(7) - 1) : 1.0F;
#pragma unroll
    for (int i = 0; i < least(8, S::Image::channels); ++i) {
      const float* row =
          S::Channels::template as<float>(block) + 5 * least(first_channel + i, S::Image::channels - 1);
      const float gain = row[1] * (1 / (1 + S::colour_noise));
      shift[i] = -row[0];
      if constexpr (S::colour_noise > 0)
        shift[i] += S::colour_noise * (row[2] * normal[0] + row[3] * normal[1] + row[4] * normal[2]);
      if constexpr (S::brightness > 0) shift[i] += quotient(brightness, gain);
      factor[i] = gain * contrast;
    }
  }
};

// The case that a block reads.
struct ChosenCase {
  int item;
  long long number;  // in its batch
  long long row;     // of the matrices

  template <class B>
  CUDACONV_INLINE ChosenCase(const B& block, bool partner) : item(block.item) {
    const PassState& pass = block.pass;
    if (partner) {
      // It may be another rank's, and so lie outside this one's share.
      item = partner_of(block.draw_item(item), block.arguments.all_cases, pass.seed, block.step()) -
             block.arguments.first_item;
    }
    number = block.place(item);
    if (pass.shuffle != 0) {
      number = nvmatrix::RandomSequence(pass.seed, pass.first_step, kShuffleStream, 0)
                   .permuted(static_cast<unsigned>(number), static_cast<unsigned>(pass.cases));
    }
    if (pass.chosen_cases != nullptr) number = pass.chosen_cases[number];
    row = pass.only_share != 0 ? block.row(block.item) : number;
  }
};

// A case of one vector calls `meanwhile` while that is on its way.
template <class S, class B, class F>
CUDACONV_INLINE void read_case(const B& block, const ChosenCase& chosen, F meanwhile) {
  using Shape = typename S::Image;
  using Stored = typename S::Stored;
  const PassState& pass = block.pass;
  constexpr int size = Stored::channels * Stored::pixels;
  const auto* stored =
      static_cast<const typename StoredAs<S::element>::Type*>(block.source(S::slot)) + chosen.row * size;

  // A data batch outgrows the L2 cache, so this asks for the case that the next step reads here.
  const int line = B::worker() * (128 / static_cast<int>(sizeof(*stored)));
  const long long ahead = pass.only_share != 0 ? block.arguments.share : block.arguments.whole;
  if (pass.shuffle == 0 && chosen.row + ahead < pass.rows && line < size)
    prefetch(stored + ahead * size + line);

  const nvmatrix::RandomSequence draws(pass.seed, block.step(), S::source, block.draw_item(chosen.item));
  const Crop<S> crop(pass, draws, chosen.number);
  Tint<S> tint;
  if constexpr (S::has_channels && Shape::planes == 1) tint.set(block, draws, 0);
  constexpr bool recolours = S::saturation > 0 || S::hue > 0;
  float chroma[2] = {};
  if constexpr (recolours) {
    const float size = 1 + S::saturation * (2 * draws.uniform(14) - 1);
    const float turns = S::hue * (2 * draws.uniform(15) - 1);
    chroma[0] = size * cosine_of_turns(turns);
    chroma[1] = size * cosine_of_turns(turns - 0.25F);
  }

  const auto vector_at = [&](const Spot& at, int y, int x, float (&values)[8]) {
    if constexpr (S::has_channels && Shape::planes > 1) tint.set(block, draws, at.channel());
    const auto* pixel = stored + crop.stored_pixel(y, x);
    const bool blank = crop.is_blank(y, x);
    float rgb[8] = {};
    if constexpr (recolours) {
#pragma unroll
      for (int c = 0; c < 3; ++c) rgb[c] = static_cast<float>(pixel[c * Stored::pixels]);
      recolour(rgb, chroma[0], chroma[1]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = 0;
      if (i >= Shape::channels) continue;
      const int channel = Shape::planes == 1 ? i : least(at.channel() + i, Shape::channels - 1);
      float value = recolours ? rgb[i] : static_cast<float>(pixel[channel * Stored::pixels]);
      if constexpr (S::has_mean)
        value -= S::Mean::template as<float>(block)[channel * Shape::pixels + at.pixel];
      value = S::has_channels ? (value + tint.shift[i]) * tint.factor[i] : value * S::scale;
      values[i] = blank ? 0.0F : value;
    }
  };
  if constexpr (S::has_folded) {
    S::Folded::template fold<S, Shape>(block, [&](int y, int x, float (&values)[8]) {
      vector_at(Spot{block.item, 0, y * Shape::width + x}, y, x, values);
    });
  } else if constexpr (Shape::vectors == 1) {
    const Spot at[1] = {{block.item, 0, 0}};
    float values[1][8];
    vector_at(at[0], 0, 0, values[0]);
    meanwhile();
    if (B::worker() == 0) S::Epilogue::apply(block, at, values);
    return;
  } else {
    for_each_vector<S>(block, vector_at);
  }
  meanwhile();
}

template <class S, class B>
CUDACONV_INLINE void read_input(const B& block) {
  read_case<S>(block, ChosenCase(block, S::partner), [] {});
}

// Two stages as one, so that a label and its image wait for memory together.
template <class First, class Second, class B>
CUDACONV_INLINE void read_inputs(const B& block) {
  if constexpr (Second::Image::vectors < First::Image::vectors) {
    read_inputs<Second, First>(block);
  } else {
    const ChosenCase chosen(block, First::partner);
    read_case<First>(block, chosen, [&] {
      read_case<Second>(
          block, Second::partner == First::partner ? chosen : ChosenCase(block, Second::partner), [] {});
    });
  }
}

}  // namespace cudaconv::kernels
