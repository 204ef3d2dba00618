#include "checkpoint/safetensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"
#include "checkpoint/text.h"

namespace wd::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

using Json = nlohmann::json;
using Event = Json::parse_event_t;

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxElements = int64_t{1} << 56;
constexpr int kMaxEntryEvents = 256;

struct DtypeInfo {
  const char* name;
  int bytes;
};
constexpr std::array<DtypeInfo, 11> kDtypes = {{{"BF16", 2},
                                                {"F16", 2},
                                                {"F32", 4},
                                                {"F8_E4M3", 1},
                                                {"F8_E5M2", 1},
                                                {"F8_E8M0", 1},
                                                {"U8", 1},
                                                {"I8", 1},
                                                {"I32", 4},
                                                {"I64", 8},
                                                {"unknown", 0}}};

// A type that the library never reads must not stop it from reading the file's other tensors.
Dtype dtype_named(std::string_view name) {
  const auto* found = std::ranges::find_if(kDtypes, [&](const DtypeInfo& info) { return name == info.name; });
  return found == kDtypes.end() ? Dtype::kOther : static_cast<Dtype>(found - kDtypes.begin());
}

template <class Callback>
void parse_events(std::string_view text, const std::string& file, const Callback& callback) {
  try {
    const Json kept = Json::parse(text.begin(), text.end(), callback);
  } catch (const Json::exception& error) {
    fail_as_invalid_json(file, error);
  }
}

// Takes each entry from the parser as soon as it is complete, so that a large header is never held as a tree.
class HeaderReader {
 public:
  HeaderReader(const std::string& file, int64_t data_start, int64_t file_bytes)
      : file_(file), data_start_(data_start), data_bytes_(file_bytes - data_start) {}

  bool take(int depth, Event event, const Json& parsed) {
    const bool opens = event == Event::object_start || event == Event::array_start;
    if (opens && depth >= kMaxJsonDepth) {
      fail(ErrorKind::kBadFile, "{}: the header nests more than {} levels deep", file_, kMaxJsonDepth);
    }
    if (depth == 0) {
      if (event == Event::object_start || event == Event::object_end) return true;
      fail(ErrorKind::kBadFile, "{}: the header is not a JSON object", file_);
    }
    if (depth == 1 && event == Event::key) {
      name_ = parsed.get<std::string>();
      events_ = 0;
      return name_ != "__metadata__";
    }
    if (name_ == "__metadata__") return false;
    if (++events_ > kMaxEntryEvents) refuse("has too long an entry");
    if (depth > 1 || event == Event::object_start) return true;
    if (event != Event::object_end) refuse("is not described by an object");
    add(parsed);
    return false;
  }

  Tensors finish() {
    std::vector<const Tensor*> placed;
    for (const auto& [name, tensor] : tensors_) {
      if (tensor.bytes > 0) placed.push_back(&tensor);
    }
    std::ranges::sort(placed, {}, &Tensor::offset);
    for (size_t index = 1; index < placed.size(); ++index) {
      const Tensor& before = *placed[index - 1];
      if (before.offset + before.bytes <= placed[index]->offset) continue;
      fail(ErrorKind::kBadFile, "{}: tensors {} and {} overlap", file_, excerpt(before.name),
           excerpt(placed[index]->name));
    }
    return std::move(tensors_);
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    fail(ErrorKind::kBadFile, "{}: tensor {} {}", file_, excerpt(name_), cause);
  }

  Shape sizes(const Json& entry, const char* key) const {
    const auto found = entry.find(key);
    if (found == entry.end() || !found->is_array()) refuse(fmt::format("has no list '{}'", key));
    Shape values;
    for (const Json& value : *found) {
      if (!value.is_number_unsigned() || value.get<uint64_t>() > uint64_t{kMaxElements}) {
        refuse(fmt::format("has a value in '{}' that is not a size", key));
      }
      values.push_back(value.get<int64_t>());
    }
    return values;
  }

  void check_shape(const Tensor& tensor) const {
    if (tensor.shape.size() > kMaxRank) refuse(fmt::format("has more than {} dimensions", kMaxRank));
    int64_t bound = 1;
    for (const int64_t size : tensor.shape) {
      if (size > kMaxElements / bound) refuse("has too many elements");
      bound *= std::max<int64_t>(size, 1);
    }
    const int64_t needed = count_of(tensor.shape) * bytes_of(tensor.dtype);
    if (tensor.dtype == Dtype::kOther || needed == tensor.bytes) return;
    refuse(fmt::format("has {} bytes, but {} {} needs {}", tensor.bytes, tensor.dtype_name, to_text(tensor.shape),
                       needed));
  }

  void add(const Json& entry) {
    const auto dtype = entry.find("dtype");
    if (dtype == entry.end() || !dtype->is_string()) refuse("has no dtype");
    const Shape range = sizes(entry, "data_offsets");
    if (range.size() != 2 || range[0] > range[1]) refuse("has data_offsets that are not a start and an end");
    if (range[1] > data_bytes_) {
      refuse(fmt::format("ends {} bytes past the end of the file, which may be truncated", range[1] - data_bytes_));
    }
    Tensor tensor{.name = name_,
                  .dtype = dtype_named(dtype->get<std::string>()),
                  .dtype_name = excerpt(dtype->get<std::string>()),
                  .shape = sizes(entry, "shape"),
                  .offset = data_start_ + range[0],
                  .bytes = range[1] - range[0]};
    check_shape(tensor);
    if (!tensors_.emplace(name_, std::move(tensor)).second) refuse("is listed twice");
  }

  const std::string& file_;
  int64_t data_start_;
  int64_t data_bytes_;
  std::string name_;
  int events_ = 0;
  Tensors tensors_;
};

std::string read_header(const InputFile& file) {
  if (file.size() < kLengthBytes) {
    fail(ErrorKind::kBadFile, "{}: has {} bytes, too few for a safetensors file", file.name(), file.size());
  }
  std::array<char, kLengthBytes> start{};
  file.read(0, kLengthBytes, start.data());
  if (std::string_view(start.data(), start.size()) == "version ") {
    fail(ErrorKind::kBadFile, "{}: is a Git LFS pointer; fetch the file with 'git lfs pull'", file.name());
  }
  const auto length = std::bit_cast<uint64_t>(start);
  if (std::cmp_greater(length, kMaxHeaderBytes)) {
    fail(ErrorKind::kBadFile, "{}: is not a safetensors file: its header would have {} bytes, and the limit is {}",
         file.name(), length, kMaxHeaderBytes);
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    fail(ErrorKind::kBadFile, "{}: is truncated inside its header of {} bytes", file.name(), length);
  }
  std::string header(length, '\0');
  file.read(kLengthBytes, static_cast<int64_t>(length), header.data());
  return header;
}

}  // namespace

int bytes_of(Dtype dtype) { return kDtypes.at(static_cast<size_t>(dtype)).bytes; }
const char* name_of(Dtype dtype) { return kDtypes.at(static_cast<size_t>(dtype)).name; }
bool is_float(Dtype dtype) { return dtype == Dtype::kBF16 || dtype == Dtype::kF16 || dtype == Dtype::kF32; }

int64_t count_of(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text.append(text.empty() ? "" : ", ").append(std::to_string(size));
  return "[" + text + "]";
}

std::string Tensor::description() const {
  return fmt::format("{}: tensor {} is {} {}", file->name(), excerpt(name), dtype_name, to_text(shape));
}

Tensors parse_header(std::string_view header, int64_t file_bytes, const std::string& file) {
  HeaderReader reader(file, kLengthBytes + static_cast<int64_t>(header.size()), file_bytes);
  parse_events(header, file + ": the header",
               [&](int depth, Event event, const Json& parsed) { return reader.take(depth, event, parsed); });
  return reader.finish();
}

void parse_index(std::string text, const std::string& file,
                 const std::function<void(const std::string& name, const std::string& shard)>& visit) {
  std::string section;
  std::string name;
  parse_events(strict_json(std::move(text), file), file, [&](int depth, Event event, const Json& parsed) {
    if (event == Event::key && depth <= 2) (depth == 1 ? section : name) = parsed.get<std::string>();
    if (section == "weight_map" && depth == 2 && event != Event::key) {
      if (!parsed.is_string()) fail(ErrorKind::kBadFile, "{}: the shard of {} is not a name", file, excerpt(name));
      visit(name, parsed.get<std::string>());
    }
    return depth < 2 && event == Event::object_start;
  });
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : file_(path), tensors_(parse_header(read_header(file_), file_.size(), file_.name())) {
  for (auto& [tensor_name, tensor] : tensors_) tensor.file = &file_;
}

const Tensor* SafetensorsFile::find(std::string_view tensor_name) const {
  const auto found = tensors_.find(tensor_name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& SafetensorsFile::get(std::string_view tensor_name) const {
  const Tensor* tensor = find(tensor_name);
  if (tensor == nullptr) fail(ErrorKind::kBadFile, "{}: tensor {} is missing", name(), excerpt(tensor_name));
  return *tensor;
}

void write_safetensors(const std::filesystem::path& path, std::vector<OutputTensor> tensors) {
  // With the widest types first, every tensor is aligned and no gap is needed, which other readers refuse.
  std::ranges::sort(tensors, std::greater{}, [](const OutputTensor& tensor) { return bytes_of(tensor.dtype); });
  Json entries = {{"__metadata__", {{"format", "pt"}}}};
  std::vector<std::string_view> pieces(2);
  int64_t offset = 0;
  for (const OutputTensor& tensor : tensors) {
    const int64_t bytes = count_of(tensor.shape) * bytes_of(tensor.dtype);
    entries[tensor.name] = {
        {"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}, {"data_offsets", Shape{offset, offset + bytes}}};
    pieces.emplace_back(static_cast<const char*>(tensor.data), static_cast<size_t>(bytes));
    offset += bytes;
  }
  std::string header = entries.dump();
  header.resize(round_up<size_t>(header.size(), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{header.size()});
  pieces[0] = {length.data(), length.size()};
  pieces[1] = header;
  write_atomically(path, pieces);
}

}  // namespace wd::checkpoint
