#include "cudaconv/cuda/muon.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>

namespace cudaconv::cuda {
namespace {

using nvmatrix::concat;

constexpr int kSquare = 32;
constexpr int kNormBlocks = 32;
// Squares that a warp takes in the product that yields X. With one it would wait for its loads.
constexpr int kHeight = 2;

bool uses_muon(const Param& param) { return param.trainable && param.learning.optimiser == Optimiser::muon; }

// One Param's share of Arguments::muon: the parts of its norm, A, the polynomial of A, and three of X.
// Only the update writes the first X, so that its padding stays zero even after a step that gave NaN.
class Room {
 public:
  Room(const Param& param, std::int64_t offset, const Target& target)
      : rows(static_cast<int>(round_up(ceil_div(param.size() / param.filters, kSquare), kHeight))),
        columns(ceil_div(param.filters, kSquare)),
        side(std::min(rows, columns)),
        offset_(offset),
        wide_(!target.tensor_cores()) {}

  [[nodiscard]] std::int64_t norm_offset() const { return offset_; }
  [[nodiscard]] std::int64_t end() const { return start(2, 3); }
  [[nodiscard]] std::string gram() const { return type(start(0, 0), side, false); }
  [[nodiscard]] std::string polynomial() const { return type(start(1, 0), side, false); }
  [[nodiscard]] std::string x(int rounds_done, bool transposed = false) const {
    return type(start(2, rounds_done == 0 ? 0 : 1 + rounds_done % 2), columns, transposed);
  }

  // In squares.
  int rows;
  int columns;
  int side;

 private:
  [[nodiscard]] std::int64_t start(std::int64_t grams, std::int64_t xs) const {
    const std::int64_t squares = grams * side * side + xs * rows * columns;
    return offset_ + kNormBlocks * std::int64_t{4} + squares * kSquare * kSquare * (wide_ ? 4 : 2);
  }
  [[nodiscard]] std::string type(std::int64_t offset, int width, bool transposed) const {
    return concat(std::boolalpha, "Squares<", offset, ", ", width, ", ", wide_, ", ", transposed, ">");
  }

  std::int64_t offset_;
  bool wide_;
};

std::int64_t offset_of(const Graph& graph, std::size_t id, const Target& target) {
  std::int64_t offset = 0;
  for (const Param& param : std::span(graph.params()).first(id)) {
    if (uses_muon(param)) offset = Room(param, offset, target).end();
  }
  return offset;
}

// to = p q^T, with the sizes in squares.
struct Product {
  std::string p;
  std::string q;
  std::string to;
  int rows;
  int columns;
  int depth;
  bool symmetric = false;
  bool polynomial = false;
};

// X p(X^T X) = p(X X^T) X, so A may take the shorter side.
Product gram(const Room& room, int round) {
  const std::string x = room.x(round, room.side == room.columns);
  return {x, x, room.gram(), room.side, room.side, std::max(room.rows, room.columns), true};
}

Product polynomial(const Room& room, int /*round*/) {
  return {room.gram(), room.gram(), room.polynomial(), room.side, room.side, room.side, true, true};
}

Product next_x(const Room& room, int round) {
  const bool tall = room.side == room.columns;
  return {tall ? room.x(round) : room.polynomial(),
          tall ? room.polynomial() : room.x(round, true),
          room.x(round + 1),
          room.rows,
          room.columns,
          room.side};
}

struct Writer {
  const WeightJobs& jobs;

  [[nodiscard]] Room room(ParamId id) const {
    return {jobs.graph.param(id), offset_of(jobs.graph, id, jobs.target), jobs.target};
  }

  void multiply(ParamId id, const Product& product, int round, KernelText& text, Launch& launch) const {
    const int height = product.symmetric ? 1 : kHeight;
    const int tasks =
        product.symmetric ? product.rows * (product.rows + 1) / 2 : product.rows / height * product.columns;
    const int ways =
        product.symmetric ? static_cast<int>(std::bit_floor<unsigned>(std::min(product.depth, kWarps))) : 1;
    const Members members = jobs.place(id)
                                .type("P", product.p)
                                .type("Q", product.q)
                                .type("To", product.to)
                                .number("columns", product.columns)
                                .number("depth", product.depth)
                                .number("height", height)
                                .number("tasks", tasks)
                                .number("ways", ways)
                                .flag("symmetric", product.symmetric)
                                .flag("polynomial", product.polynomial)
                                .flag("first_round", round == 0);
    constexpr int kSquareBytes = kSquare * kSquare * 4;
    if (jobs.target.tensor_cores()) {
      text.job("muon_product", text.declare(members), ceil_div(tasks, kWarps / ways), false);
      if (ways > 1) launch.shared_bytes = kWarps * kSquareBytes;
    } else {
      text.job("plain_muon_product", text.declare(members), product.rows * product.columns, false);
      launch.shared_bytes = 2 * (kSquareBytes + kSquare * 4);
    }
    launch.flops += 2.0 * kSquare * kSquare * kSquare * product.rows * product.columns * product.depth;
    // That launch leaves most of the GPU idle.
    if (product.polynomial && round == 0) weigh(id, text);
  }

  void weigh(ParamId id, KernelText& text) const {
    const Members members = jobs.place(id)
                                .number("width", width_of(jobs.graph.param(id).size()))
                                .number("norm_offset", room(id).norm_offset());
    text.job("weigh", text.declare(members), kNormBlocks, false);
  }

  void step(ParamId id, KernelText& text, Launch& launch) const {
    const Param& param = jobs.graph.param(id);
    const int width = width_of(param.filters);
    const Members members = jobs.publishing(id, !param.learning.is_limited(), text, launch)
                                .number("width", width)
                                .number("norm_offset", room(id).norm_offset())
                                .type("Direction", room(id).x(param.learning.rounds));
    text.job("muon_step", text.declare(members), static_cast<int>(ceil_div(param.size() / width, kThreads)),
             false);
    launch.bytes += 10.0 * static_cast<double>(param.size());
  }
};

}  // namespace

std::int64_t muon_bytes(const Graph& graph, const Target& target) {
  return offset_of(graph, graph.params().size(), target);
}

std::string muon_input(const Graph& graph, ParamId id, const Target& target) {
  return Room(graph.param(id), offset_of(graph, id, target), target).x(0);
}

void write_muon(const WeightJobs& jobs, std::span<const ParamId> params, std::vector<Launch>& launches) {
  const Graph& graph = jobs.graph;
  const Writer writer{jobs};
  std::vector<ParamId> all;
  std::ranges::copy_if(params, std::back_inserter(all),
                       [&](ParamId id) { return uses_muon(graph.param(id)); });
  // The longest jobs start first.
  std::ranges::stable_sort(all, std::greater(), [&](ParamId id) { return graph.param(id).size(); });

  std::vector<ParamId> unfinished = all;
  for (int round = 0; !unfinished.empty(); ++round) {
    for (const auto& [kind, product] :
         {std::pair("muon_gram", &gram), std::pair("muon_polynomial", &polynomial),
          std::pair("muon_round", &next_x)}) {
      const auto add = [&, of = product](ParamId id, KernelText& text, Launch& launch) {
        writer.multiply(id, of(writer.room(id), round), round, text, launch);
      };
      jobs.write(kind, unfinished, add, launches);
    }
    std::erase_if(unfinished, [&](ParamId id) { return graph.param(id).learning.rounds == round + 1; });
  }
  jobs.write("muon_step", all, std::bind_front(&Writer::step, writer), launches);
}

}  // namespace cudaconv::cuda
