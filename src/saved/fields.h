// Reads the fields of a JSON object, each with its type and range checked.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "saved/document.h"

namespace sparseconv_files {

struct Range {
  int64_t least, most;
};

class Fields {
 public:
  // `place` names the object in messages.
  Fields(const Node& node, std::string place) : node_(node), place_(std::move(place)) {
    require(std::holds_alternative<Node::Object>(node.value), "expected an object");
    is_read_.resize(node.items.size());
  }

  [[noreturn]] void fail(const std::string& problem) const {
    throw InvalidFile(place_ + ": " + problem);
  }

  void require(bool holds, const char* problem) const {
    if (!holds) fail(problem);
  }

  void extend_place(const std::string& more) { place_ += more; }

  const Node& any(const std::string& key) {
    const size_t index = std::find(keys().begin(), keys().end(), key) - keys().begin();
    if (index == keys().size()) fail("it has no " + key);
    is_read_[index] = true;
    return node_.items[index];
  }

  bool flag(const std::string& key) { return as<bool>(any(key), key, "true or false"); }

  const std::string& text(const std::string& key) { return as<std::string>(any(key), key, "text"); }

  double number(const std::string& key) {
    const Node& node = any(key);
    if (const auto* whole = std::get_if<int64_t>(&node.value)) return double(*whole);
    const double number = as<double>(node, key, "a number");
    if (!std::isfinite(number)) fail(key + " must be finite");
    return number;
  }

  int64_t integer(const std::string& key, Range range) { return within(any(key), key, range); }

  const std::vector<Node>& list(const std::string& key, Range length) {
    const Node& node = any(key);
    as<Node::List>(node, key, "a list");
    within(Node{int64_t(node.items.size()), {}}, "the length of " + key, length);
    return node.items;
  }

  std::vector<int64_t> integers(const std::string& key, Range length, Range range) {
    std::vector<int64_t> numbers;
    for (const Node& item : list(key, length)) numbers.push_back(within(item, key, range));
    return numbers;
  }

  // The place of the field's text among `names`.
  template <class Names>
  int choice(const std::string& key, const Names& names) {
    const std::string& given = text(key);
    const auto found = std::find(std::begin(names), std::end(names), given);
    if (found == std::end(names)) fail("there is no " + key + " called " + excerpt(given));
    return int(found - std::begin(names));
  }

  // A field that nothing has read could only be a mistake, or change the meaning of the others.
  void finish() const {
    for (size_t index = 0; index < is_read_.size(); ++index) {
      if (!is_read_[index]) fail("it has the unknown field " + excerpt(keys()[index]));
    }
  }

 private:
  const std::vector<std::string>& keys() const { return std::get<Node::Object>(node_.value).keys; }

  template <class T>
  const T& as(const Node& node, const std::string& name, const char* expected) const {
    if (!std::holds_alternative<T>(node.value)) fail(name + " must be " + expected);
    return std::get<T>(node.value);
  }

  int64_t within(const Node& node, const std::string& name, Range range) const {
    const int64_t number = as<int64_t>(node, name, "an integer of 64 bits");
    if (number >= range.least && number <= range.most) return number;
    const std::string least = std::to_string(range.least), most = std::to_string(range.most);
    fail(name + " must be " + (least == most ? least : "from " + least + " to " + most) + ", got " +
         std::to_string(number));
  }

  const Node& node_;
  std::string place_;
  std::vector<bool> is_read_;
};

}  // namespace sparseconv_files
