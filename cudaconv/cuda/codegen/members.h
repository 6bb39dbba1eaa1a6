// Prints typed values as a struct of constants and types, which is all that a template is told about its net.
//
//   a number, flag or enum `max_scale`   the constant max_scale
//   a Shape, Window, Read or Array       the type Dims, Axis, Tile or InGlobal, with the name in CamelCase
//   an optional `mean`                   has_mean, and the value if there is one
//   a struct with CUDACONV_FIELDS        its fields; in a list, or as Squares or Folding, a template of its
//   name over them
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "cudaconv/cuda/codegen/kernel_text.h"
#include "cudaconv/cuda/ir/calls.h"
#include "cudaconv/ir/neurons.cuh"
#include "nvmatrix/text.h"

namespace cudaconv::cuda {

// Where a stage finds its operands.
struct Places {
  std::function<std::string(const Read&)> tile;
  std::function<Array(const Array&)> array = std::identity();
};

class Members {
 public:
  explicit Members(KernelText& kernel, Places places = {}) : kernel_(kernel), places_(std::move(places)) {}

  Members& type(std::string_view name, std::string_view type);

  Members& add(std::string_view name, bool value) { return constant(name, value ? "true" : "false"); }
  Members& add(std::string_view name, int value) { return constant(name, std::to_string(value)); }
  Members& add(std::string_view name, std::int64_t value) { return constant(name, std::to_string(value)); }
  Members& add(std::string_view name, std::uint32_t value) {
    return constant(name, std::to_string(value) + "U");
  }
  Members& add(std::string_view name, float value);
  Members& add(std::string_view name, const Shape& shape) { return type(name, dims_type(shape)); }
  Members& add(std::string_view name, const Window& window) { return add(name, Taps{window}); }
  Members& add(std::string_view name, const Taps& taps);
  Members& add(std::string_view name, const Read& read) { return type(name, places_.tile(read)); }
  Members& add(std::string_view name, const Array& array) {
    return type(name, kernel_.type_of(places_.array(array)));
  }
  Members& add(std::string_view name, const std::vector<Read>& reads);
  Members& add(std::string_view name, const calls::Squares& squares) { return type(name, instance(squares)); }
  Members& add(std::string_view name, const calls::Folding& folding) { return type(name, instance(folding)); }
  // Such data reaches a kernel in a table.
  Members& add(std::string_view /*name*/, const std::vector<float>& /*values*/) { return *this; }
  Members& add(std::string_view /*name*/, const AxisMap& /*map*/) { return *this; }

  template <class Enum>
    requires std::is_enum_v<Enum>
  Members& add(std::string_view name, Enum member) {
    return constant(name, nvmatrix::concat(entry_of(kNamesOf<Enum>, 0), "::", name_of(member)));
  }
  template <class T>
  Members& add(std::string_view name, const std::optional<T>& value) {
    add(nvmatrix::concat("has_", name), value.has_value());
    return value ? add(name, *value) : *this;
  }
  template <Described T>
  Members& add(std::string_view name, const std::vector<T>& items) {
    std::vector<std::string> types;
    types.reserve(items.size());
    for (const T& item : items) types.push_back(instance(item));
    return type(name, "Each<" + joined(types) + ">");
  }
  template <Described T>
  Members& add(std::string_view /*name*/, const T& object) {
    return fields(object);
  }
  template <class... Kinds>
  Members& add(std::string_view /*name*/, const std::variant<Kinds...>& object) {
    return fields(object);
  }

  template <Described T>
  Members& fields(const T& object) {
    for_each_field(object, [&](std::string_view name, const auto& field) { add(name, field); });
    return *this;
  }
  template <class... Kinds>
  Members& fields(const std::variant<Kinds...>& object) {
    std::visit([&](const auto& kind) { fields(kind); }, object);
    return *this;
  }

  // Returns the struct's name.
  std::string declare() { return kernel_.declare(text_); }

 private:
  Members& constant(std::string_view name, std::string_view value);
  template <Described T>
  std::string instance(const T& object) {
    return nvmatrix::concat(name_of(object), "<", Members(kernel_, places_).fields(object).declare(), ">");
  }

  KernelText& kernel_;
  Places places_;
  std::string text_;
};

}  // namespace cudaconv::cuda
