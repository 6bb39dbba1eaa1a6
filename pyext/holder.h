// How Python holds an object that has threads of its own.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <stdexcept>

#ifndef _WIN32
#include <unistd.h>
#endif

// A forked process inherits objects but none of their threads, and would wait for those forever.
class Owner {
 public:
  [[nodiscard]] bool is_this_process() const { return process_ == this_process(); }

  void check() const {
    if (is_this_process()) return;
    throw std::invalid_argument("a net cannot be used across a fork; build or load it in the new process");
  }

 private:
#ifdef _WIN32
  static int this_process() { return 0; }
#else
  static int this_process() { return getpid(); }
#endif

  int process_ = this_process();
};

template <class Object>
struct DeleteWithoutGil {
  Owner owner;

  void operator()(Object* object) const {
    if (!owner.is_this_process()) return;
    const pybind11::gil_scoped_release released;
    std::default_delete<Object>()(object);
  }
};

template <class Object>
using Holder = std::unique_ptr<Object, DeleteWithoutGil<Object>>;
