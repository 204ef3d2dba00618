#pragma once

#include <filesystem>

namespace wd::checkpoint {

// `path`, unless there is no such file and it is the "owner/name" of a model in Hugging Face's local cache.
std::filesystem::path locate(const std::filesystem::path& path);

}  // namespace wd::checkpoint
