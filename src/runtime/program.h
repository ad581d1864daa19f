// A program as plain data. It mirrors sparseconv/program/program.py, which says what each part is.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "common/types.h"

namespace sparseconv::runtime {

enum class Kind : int { kGrid, kMap, kFeatures, kArray };

struct Type {
  Kind kind;
  DType dtype;   // int32 values are given as kFloat32, which has their size
  int64_t size;  // a grid's columns, a map's offsets, features' channels or an array's elements
  int grid;      // whose sites are the rows of features or of a map
};

constexpr int kAbsent = -1;

struct Step {
  std::string operation;
  std::vector<int> inputs, outputs;
  std::map<std::string, std::variant<double, std::string, std::vector<int64_t>>> attributes;

  double number(const char* name) const { return std::get<double>(attributes.at(name)); }

  const std::vector<int64_t>& integers(const char* name) const {
    return std::get<std::vector<int64_t>>(attributes.at(name));
  }

  // The place of the attribute's text among `names`.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<const char*> names) const {
    const std::string& text = std::get<std::string>(attributes.at(name));
    int index = 0;
    for (const char* known : names) {
      if (text == known) return Enum(index);
      ++index;
    }
    throw std::invalid_argument(operation + " has no " + name + " called " + text);
  }
};

// The caller writes a stage's inputs into the arena before it runs, and reads its outputs after.
// The first stage's inputs stay there, so that it can run again.
struct Stage {
  std::vector<int> inputs;
  std::vector<Step> steps;
  std::vector<int> outputs;
};

// A later stage, such as the backward pass, may read what an earlier one made.
struct Program {
  std::vector<Type> types;  // by value
  std::vector<Stage> stages;
  std::vector<int> external;  // inputs that stay in the caller's memory
  std::vector<int> constant;  // those of them that never change
};

}  // namespace sparseconv::runtime
