#include "forge/system/installation.h"

#include "base/error.h"

namespace wd::forge {
namespace {

fs::path program_dir() { return fs::read_symlink("/proc/self/exe").parent_path(); }

}  // namespace

const fs::path& runtime_dir() {
  static const fs::path folder = [] {
    fs::path beside = program_dir() / "warpforge-runtime";
    if (!fs::is_directory(beside)) fail(ErrorKind::kBadFile, "{}: missing; keep it beside warpforge", beside.string());
    return beside;
  }();
  return folder;
}

std::vector<fs::path> fetched_places(const fs::path& path) {
  std::vector<fs::path> places = {program_dir().parent_path() / ".deps" / path};
#ifdef WD_SOURCE_DIR
  places.push_back(fs::path(WD_SOURCE_DIR) / ".deps" / path);
#endif
  return places;
}

}  // namespace wd::forge
