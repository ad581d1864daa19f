// What a program file holds, once a library has parsed it: Python's `json` and `safetensors`, or
// src/library. Nothing here has been checked.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

// Each device's code has a namespace of its own. This one has the types that they share.
namespace sparseconv_files {

// A JSON value. An object's keys are beside its items.
struct Node {
  struct Null {};
  struct List {};
  struct Object {
    std::vector<std::string> keys;
  };

  std::variant<Null, bool, int64_t, double, std::string, List, Object> value;
  std::vector<Node> items;
};

struct TensorType {
  std::string dtype;  // as safetensors spells it
  std::vector<int64_t> shape;
};

using Metadata = std::map<std::string, std::string>;
using TensorTypes = std::map<std::string, TensorType>;

struct InvalidFile : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Called with the depth of each value that becomes a `Node`.
inline void check_depth(int depth) {
  if (depth > 32) throw InvalidFile("its JSON is nested too deeply");
}

// A file's own text, as it may stand in a message: short, and with no control characters.
inline std::string excerpt(const std::string& text) {
  constexpr size_t kLongest = 80;
  std::string shown = text.substr(0, kLongest);
  for (char& letter : shown) letter = letter >= ' ' && letter <= '~' ? letter : '?';
  return '"' + shown + (text.size() > kLongest ? "...\"" : "\"");
}

template <class Integers>
std::string listed(const Integers& numbers) {
  std::string text;
  for (const auto number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return '[' + text + ']';
}

}  // namespace sparseconv_files
