// The safetensors container: the length of a JSON header, that header, and the tensors' bytes.
#pragma once

#include <filesystem>
#include <string_view>

#include "saved/document.h"

namespace sparseconv_files {

struct Tensor : TensorType {
  std::string_view bytes;
};

// Its tensors point into memory that it does not own.
struct Container {
  Metadata metadata;
  std::map<std::string, Tensor> tensors;
};

// These three throw InvalidFile.
Node parse_json(std::string_view text);
Container parse_container(std::string_view contents);
// It checks the header before it takes memory for the rest.
std::string read_container(const std::filesystem::path& path);

// The file is replaced whole, or not at all.
void write_container(const std::filesystem::path& path,
                     const std::map<std::string, Tensor>& tensors);

}  // namespace sparseconv_files
