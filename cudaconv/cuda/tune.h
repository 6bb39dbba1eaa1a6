#pragma once
#include <cstdlib>
inline long tune(const char* name, long otherwise) {
  const char* v = std::getenv(name);
  return v ? std::atol(v) : otherwise;
}
