// Python names the members of the engine's enums by strings.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

template <class Enum>
Enum choice(const std::string& word, std::initializer_list<std::pair<std::string_view, Enum>> members) {
  std::string known;
  for (const auto& [name, member] : members) {
    if (name == word) return member;
    known.append(known.empty() ? "" : ", ").append(name);
  }
  throw std::invalid_argument("'" + word + "' is not one of " + known);
}
