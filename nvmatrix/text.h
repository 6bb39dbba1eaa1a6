// Text for messages and generated source. g++ 12 has no <format>.
#pragma once

#include <locale>
#include <sstream>
#include <string>

namespace nvmatrix {

// Joins whatever a stream can print, whatever the process's locale.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

}  // namespace nvmatrix
