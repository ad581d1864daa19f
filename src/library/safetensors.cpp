#include "library/safetensors.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "saved/fields.h"

namespace sparseconv_files {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr size_t kLengthBytes = 8, kLongestHeader = 32 << 20;
constexpr int64_t kMostAxes = 32;
constexpr char kMetadata[] = "__metadata__";

const std::map<std::string, int> kElementBytes = {
    {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"U16", 2}, {"I16", 2}, {"F16", 2}, {"BF16", 2},
    {"U32", 4},  {"I32", 4}, {"F32", 4}, {"U64", 8}, {"I64", 8}, {"F64", 8}};

Node node_of(const Json& value, int depth) {
  check_depth(depth);
  if (value.is_boolean()) return {value.get<bool>(), {}};
  if (value.is_string()) return {value.get<std::string>(), {}};
  if (value.is_number_float()) return {value.get<double>(), {}};
  if (value.is_null() || (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX))
    return {};  // which no field takes for a number
  if (value.is_number()) return {value.get<int64_t>(), {}};
  Node node{Node::List{}, {}};
  Node::Object object;
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_object()) object.keys.push_back(item.key());
    node.items.push_back(node_of(*item, depth + 1));
  }
  if (value.is_object()) node.value = std::move(object);
  return node;
}

// `start` has the first bytes of a file of that `size`.
size_t header_bytes(std::string_view start, uint64_t size) {
  if (start.size() < kLengthBytes) throw InvalidFile("it is truncated, or is no safetensors file");
  uint64_t length = 0;
  for (size_t i = 0; i < kLengthBytes; ++i) length |= uint64_t(uint8_t(start[i])) << 8 * i;
  if (length > std::min<uint64_t>(size - kLengthBytes, kLongestHeader)) {
    throw InvalidFile("it is truncated, or is no safetensors file: it has " + std::to_string(size) +
                      " bytes, and a header of " + std::to_string(length));
  }
  return size_t(length);
}

Metadata metadata_of(const Node& node) {
  Metadata metadata;
  const Fields fields(node, "its metadata");
  const std::vector<std::string>& keys = std::get<Node::Object>(node.value).keys;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto* text = std::get_if<std::string>(&node.items[i].value);
    fields.require(text, "each must be text");
    metadata[keys[i]] = *text;
  }
  return metadata;
}

struct Header {
  Container container;  // with no bytes yet
  std::map<std::string, Range> places;
};

// The tensors must fill the `data_bytes` after the header, with no gap and no overlap.
Header parse_header(std::string_view text, int64_t data_bytes) {
  const Node root = parse_json(text);
  const Fields whole(root, "its header");
  const std::vector<std::string>& names = std::get<Node::Object>(root.value).keys;
  Header header;
  std::vector<std::pair<int64_t, int64_t>> places;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == kMetadata) {
      header.container.metadata = metadata_of(root.items[i]);
      continue;
    }
    Fields fields(root.items[i], "the tensor " + excerpt(names[i]));
    const TensorType type{fields.text("dtype"),
                          fields.integers("shape", {0, kMostAxes}, {0, INT64_MAX})};
    const std::vector<int64_t> ends = fields.integers("data_offsets", {2, 2}, {0, INT64_MAX});
    if (!kElementBytes.count(type.dtype)) fields.fail("there is no dtype " + excerpt(type.dtype));
    fields.require(ends[1] <= data_bytes, "the file is truncated before its end");
    int64_t bytes =
        std::count(type.shape.begin(), type.shape.end(), 0) ? 0 : kElementBytes.at(type.dtype);
    for (const int64_t size : type.shape) {
      fields.require(!bytes || size <= data_bytes / bytes, "its shape is larger than the file");
      bytes *= size;
    }
    fields.require(ends[1] - ends[0] == bytes, "its bytes are not as many as its shape needs");
    header.container.tensors[names[i]] = {type, {}};
    header.places[names[i]] = {ends[0], ends[1]};
    places.emplace_back(ends[0], ends[1]);
  }
  std::sort(places.begin(), places.end());
  int64_t reached = 0;
  for (const auto& [begin, end] : places)
    whole.require(begin == std::exchange(reached, end), "the tensors overlap, or leave a gap");
  whole.require(reached == data_bytes, "the file goes on after its last tensor");
  return header;
}

// Wider types come first, which aligns every tensor.
void write_to(std::ostream& file, const std::map<std::string, Tensor>& tensors) {
  Json header = Json::object();
  std::vector<std::string_view> parts;
  size_t reached = 0;
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (kElementBytes.at(tensor.dtype) != width) continue;
      const std::vector<size_t> ends = {reached, reached + tensor.bytes.size()};
      header[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", ends}};
      parts.push_back(tensor.bytes), reached = ends[1];
    }
  }
  std::string text = header.dump();
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  for (size_t i = 0; i < kLengthBytes; ++i) file.put(char(uint64_t(text.size()) >> 8 * i));
  file << text;
  for (const std::string_view part : parts) file.write(part.data(), std::streamsize(part.size()));
}

}  // namespace

Node parse_json(std::string_view text) {
  try {
    return node_of(Json::parse(text.begin(), text.end()), 0);
  } catch (const Json::parse_error& error) {
    throw InvalidFile("its JSON is malformed at byte " + std::to_string(error.byte));
  } catch (const Json::out_of_range&) {
    throw InvalidFile("its JSON has a number that is too large");
  }
}

Container parse_container(std::string_view contents) {
  const size_t length = header_bytes(contents, contents.size());
  const std::string_view data = contents.substr(kLengthBytes + length);
  Header header = parse_header(contents.substr(kLengthBytes, length), int64_t(data.size()));
  for (const auto& [name, place] : header.places) {
    header.container.tensors[name].bytes =
        data.substr(size_t(place.least), size_t(place.most - place.least));
  }
  return std::move(header.container);
}

std::string read_container(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) throw InvalidFile("it cannot be read: " + error.message());
  std::ifstream file(path, std::ios::binary);
  std::string contents;
  const auto read_to = [&](uint64_t end) {
    const size_t begin = contents.size();
    contents.resize(size_t(end));
    if (!file.read(contents.data() + begin, std::streamsize(end - begin)))
      throw InvalidFile("it cannot be read");
  };
  read_to(std::min<uint64_t>(size, kLengthBytes));
  read_to(kLengthBytes + header_bytes(contents, size));
  parse_header(std::string_view(contents).substr(kLengthBytes), int64_t(size - contents.size()));
  read_to(size);
  return contents;
}

void write_container(const fs::path& path, const std::map<std::string, Tensor>& tensors) {
  const fs::file_status old = fs::status(path);
  if (fs::exists(old) && !fs::is_regular_file(old)) throw InvalidFile("it is not a regular file");
  std::random_device random;
  fs::path partial = path;
  partial.replace_filename("." + std::to_string(random()) + std::to_string(random()) + ".partial");
  try {
    std::ofstream file(partial, std::ios::binary);
    if (file && fs::exists(old)) fs::permissions(partial, old.permissions());
    write_to(file, tensors);
    file.close();
    if (!file) throw InvalidFile("it cannot be written");
    fs::rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

}  // namespace sparseconv_files
