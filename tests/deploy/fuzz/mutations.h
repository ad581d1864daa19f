// Changes to a program file. Most keep its checksum right, so that they reach the later checks.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <string>

struct Random {
  std::mt19937_64 engine;

  size_t below(size_t count) { return engine() % count; }
  bool one_in(size_t count) { return below(count) == 0; }
};

struct File {
  nlohmann::json program;
  std::map<std::string, std::string> tensors;  // their bytes, by name

  static File parse(const std::string& contents);

  // Each weight gets a tensor of the size that it asks for, and other tensors go.
  void fit_tensors();
  std::string contents(Random* damages_header = nullptr) const;
};

void mutate_program(File& file, Random& random);
void mutate_bytes(std::string& contents, Random& random);
