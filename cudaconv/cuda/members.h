// The text of a struct of constants and types, which is all that a stage is told about its net.
#pragma once

#include <cstdint>
#include <ios>
#include <string>
#include <string_view>

#include "cudaconv/ops.h"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {

enum class Memory : std::uint8_t { shared, arena, packed, weights, tables };

inline std::string array_type(Memory memory, std::int64_t offset) {
  constexpr const char* kNames[] = {"shared", "arena", "packed", "weights", "tables"};
  return nvmatrix::concat("Array<Memory::", kNames[static_cast<int>(memory)], ", ", offset, ">");
}

inline std::string dims_type(const Shape& shape) {
  return nvmatrix::concat("Dims<", shape.channels, ", ", shape.height, ", ", shape.width, ">");
}

class Members {
 public:
  Members& constant(std::string_view name, std::string_view value) {
    text_ += nvmatrix::concat("  static constexpr auto ", name, " = ", value, ";\n");
    return *this;
  }
  Members& number(std::string_view name, std::int64_t value) { return constant(name, std::to_string(value)); }
  Members& flag(std::string_view name, bool value) { return constant(name, value ? "true" : "false"); }
  Members& real(std::string_view name, float value) {
    return constant(name, nvmatrix::concat(std::hexfloat, value, "F"));
  }
  Members& type(std::string_view name, std::string_view type) {
    text_ += nvmatrix::concat("  using ", name, " = ", type, ";\n");
    return *this;
  }
  Members& axis(std::string_view name, const Window& window) {
    return type(name, nvmatrix::concat("Axis<", window.size, ", ", window.stride, ", ", window.start, ">"));
  }
  Members& append(const Members& more) {
    text_ += more.text_;
    return *this;
  }

  [[nodiscard]] std::string as_struct(std::string_view name) const {
    return nvmatrix::concat("struct ", name, " {\n", text_, "};\n");
  }

 private:
  std::string text_;
};

}  // namespace cudaconv::cuda
