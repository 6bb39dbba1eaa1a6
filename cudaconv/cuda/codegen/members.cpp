#include "cudaconv/cuda/codegen/members.h"

#include <cstddef>
#include <ios>
#include <string_view>
#include <vector>

namespace cudaconv::cuda {

using nvmatrix::concat;

Members& Members::constant(std::string_view name, std::string_view value) {
  text_ += concat("  static constexpr auto ", name, " = ", value, ";\n");
  return *this;
}

Members& Members::type(std::string_view name, std::string_view type) {
  text_ += "  using ";
  for (std::size_t i = 0; i < name.size(); ++i) {
    if (name[i] != '_')
      text_ += i == 0 || name[i - 1] == '_' ? static_cast<char>(name[i] - 'a' + 'A') : name[i];
  }
  text_ += concat(" = ", type, ";\n");
  return *this;
}

Members& Members::add(std::string_view name, float value) {
  return constant(name, concat(std::hexfloat, value, "F"));
}

Members& Members::add(std::string_view name, const Taps& taps) {
  return type(name,
              concat("Axis<", taps.size, ", ", taps.stride, ", ", taps.start, ", ", taps.dilation, ">"));
}

Members& Members::add(std::string_view name, const std::vector<Read>& reads) {
  for (std::size_t i = 0; i < reads.size(); ++i) add(concat(name, i), reads[i]);
  return *this;
}

}  // namespace cudaconv::cuda
