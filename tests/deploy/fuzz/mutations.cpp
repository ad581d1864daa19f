#include "mutations.h"

#include <zlib.h>

#include <cstring>

namespace {

using Json = nlohmann::json;
constexpr size_t kLengthBytes = 8, kLargestTensor = 1 << 16;

const Json kOddValues = Json::parse(R"([
  -1, 0, 1, 2, 3, 4, 5, 7, 8, 16, 27, 33, 128, 255, 32768, 65536, 65537, 1048576, 268435456,
  1073741824, 2147483647, 2147483648, -2147483648, -2147483649, 4294967296, 8589934592,
  -8589934592, 8589934593, 9223372036854775807, -9223372036854775808, 18446744073709551615,
  0.5, -1.5, 1e308, true, false, null, "", [], {}, [[]], "F16", "BF16", "F32", "F64", "I32"])");

// Each part of a document, with the key that it or its list has.
void collect(Json& value, const std::string& key, std::vector<std::pair<std::string, Json*>>& all) {
  constexpr size_t kMostOfAList = 6;  // or nearly every change would be to an offset
  all.emplace_back(key, &value);
  if (!value.is_structured()) return;
  size_t numbers = 0;
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_array() && item->is_number() && key != "inputs" && ++numbers > kMostOfAList) break;
    collect(*item, value.is_object() ? item.key() : key, all);
  }
}

void mutate_json(Json& root, Random& random) {
  std::vector<std::pair<std::string, Json*>> all, namesakes;
  collect(root, "", all);
  const auto [key, pointer] = all[random.below(all.size())];
  for (const auto& other : all) {
    if (other.first == key && other.second->type() == pointer->type()) namesakes.push_back(other);
  }
  Json& value = *pointer;
  const size_t way = random.below(6);
  if (way == 0) {
    value = kOddValues[random.below(kOddValues.size())];
  } else if (way < 3 || value.is_string() || value.empty()) {
    value = Json(*namesakes[random.below(namesakes.size())].second);
  } else if (value.is_boolean()) {
    value = !value.get<bool>();
  } else if (value.is_number_integer()) {
    value =
        int64_t(way == 3 ? 2 * value.get<uint64_t>() : value.get<uint64_t>() + random.below(5) - 2);
  } else if (value.is_structured()) {
    const auto item = std::next(value.begin(), random.below(value.size()));
    value.is_array() && way == 3 ? value.push_back(Json(*item)) : void(value.erase(item));
  }
}

// Appends a copy of some value that reads others, and makes it the only output.
void graft(Json& program, Random& random) {
  Json& values = program.at("values");
  if (!values.is_array() || values.empty()) return;
  Json copy = values.at(random.below(values.size()));
  for (Json& input : copy.at("inputs")) {
    if (random.one_in(3)) input = int(random.below(values.size() + 3)) - 1;
  }
  values.push_back(copy);
  if (random.one_in(2)) return;
  Json output = program.at("outputs").at(0);
  output["value"] = values.size() + 1, output["shape"] = {1 + random.below(8)};
  output["name"] = std::to_string(values.size());
  program["outputs"].push_back(output);
}

// Gives every layer of some width another, which keeps a program whole more often than not.
void widen(Json& program, Random& random) {
  const Json from = 1 + random.below(8), to = 1 + random.below(40);
  std::vector<std::pair<std::string, Json*>> all;
  collect(program, "", all);
  for (const auto& [key, value] : all) {
    if ((key == "channels" || key == "shape" || key == "groups") && *value == from) *value = to;
  }
}

void retype(Json& program, Random& random) {
  constexpr const char* kDTypes[] = {"F16", "BF16", "F32", "F64"};
  const char* dtype = kDTypes[random.below(4)];
  std::vector<std::pair<std::string, Json*>> all;
  collect(program, "", all);
  for (const auto& [key, value] : all) {
    if (key == "dtype" && value->is_string()) *value = dtype;
  }
}

size_t bytes_of(const Json& weight) {
  const std::string dtype = weight.at("dtype");
  size_t bytes = dtype == "F64" ? 8 : dtype == "F32" || dtype == "I32" ? 4 : 2;
  for (const Json& size : weight.at("shape")) bytes *= size.get<size_t>();
  return bytes;
}

// Calls `visit(name, value)` for each value that is near enough to a weight's.
template <class Visit>
void for_each_weight(const Json& program, const Visit& visit) {
  if (!program.contains("values")) return;
  for (const Json& value : program["values"]) {
    try {
      if (value.contains("tensor")) visit(value.at("tensor").get<std::string>(), value);
    } catch (const Json::exception&) {
    }
  }
}

}  // namespace

File File::parse(const std::string& contents) {
  uint64_t length;
  std::memcpy(&length, contents.data(), kLengthBytes);
  const Json header = Json::parse(contents.substr(kLengthBytes, length));
  File file;
  file.program = Json::parse(header.at("__metadata__").at("program").get<std::string>());
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    const size_t begin = tensor["data_offsets"][0], end = tensor["data_offsets"][1];
    file.tensors[name] = contents.substr(kLengthBytes + length + begin, end - begin);
  }
  return file;
}

// A byte of 0x3C gives a finite number in every float type.
void File::fit_tensors() {
  std::map<std::string, std::string> fitted;
  for_each_weight(program, [&](const std::string& name, const Json& weight) {
    const size_t bytes = std::min(bytes_of(weight), kLargestTensor);
    fitted[name] = tensors[name].size() == bytes ? tensors[name] : std::string(bytes, '\x3C');
  });
  tensors = std::move(fitted);
}

std::string File::contents(Random* damages_header) const {
  const std::string text = program.dump();
  Json header;
  std::string data;
  for (const auto& [name, bytes] : tensors) {
    header[name] = {{"dtype", "U8"},
                    {"shape", {bytes.size()}},
                    {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  for_each_weight(program, [&](const std::string& name, const Json& weight) {
    header.at(name).update({{"dtype", weight.at("dtype")}, {"shape", weight.at("shape")}});
  });
  const std::string summed = text + data;
  char checksum[9];
  std::snprintf(checksum, sizeof(checksum), "%08lx",
                crc32_z(0, reinterpret_cast<const Bytef*>(summed.data()), summed.size()));
  header["__metadata__"] = {{"format", "sparseconv-program"},
                            {"format_version", "1"},
                            {"checksum", checksum},
                            {"program", text}};
  if (damages_header) mutate_json(header, *damages_header);
  const std::string start = header.dump();
  const uint64_t length = start.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + start + data;
}

void mutate_program(File& file, Random& random) {
  try {
    do {
      const size_t way = random.below(16);
      (way == 0 ? widen : way == 1 ? retype : way < 6 ? graft : mutate_json)(file.program, random);
    } while (random.one_in(3));
  } catch (const Json::exception&) {  // an earlier change took away what this one needs
  }
  if (!random.one_in(10)) file.fit_tensors();
}

void mutate_bytes(std::string& contents, Random& random) {
  do {
    const size_t at = random.below(random.one_in(4) ? kLengthBytes : contents.size() + 1);
    const size_t way = random.below(4), count = 1 + random.below(64);
    if (at >= contents.size()) {
      contents += char(random.engine());
    } else if (way == 0) {
      contents.resize(at);
    } else if (way == 1) {
      contents.replace(at, count, count, "[{\"9"[random.below(4)]);
    } else {
      contents[at] = char(way == 2 ? random.engine() : contents[at] ^ 1 << random.below(8));
    }
  } while (random.one_in(2));
}
