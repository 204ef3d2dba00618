#include "forge/campaign/workers/worker.h"

#include <algorithm>

namespace wd::forge {

std::optional<Turn::Result> Turn::submit(Solution solution, std::string note) const {
  const Admission admission = run.submit({track.id, worker.name, worker.team, std::move(solution), std::move(note)});
  if (admission.attempt == 0) return std::nullopt;
  Result result{{}, admission.repeat};
  const auto at_rest = [&] {
    result.attempt = run.ledger().attempt(admission.attempt);
    return run.is_at_rest(result.attempt);
  };
  if (!run.wait_until(at_rest, stop)) return std::nullopt;
  return result;
}

void Turn::miss(const std::string& cause) const { run.ledger().record_miss(worker.name, run.secrets().redact(cause)); }

std::unique_ptr<Worker> make_worker(const TeamConfig& team) {
  if (team.kind == TeamConfig::Kind::kModel) return make_model_worker(team);
  return team.kind == TeamConfig::Kind::kAgent ? make_agent_worker(team) : make_search_worker(team);
}

std::vector<fs::path> solution_files(const fs::path& folder) {
  std::vector<fs::path> files;
  if (!fs::is_directory(folder)) return files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path type = entry.path().extension();
    const bool hidden = entry.path().filename().string().starts_with('.');
    if (hidden || is_exported_ahead(entry.path())) continue;
    if (type == ".json" || type == ".cu" || type == ".cpp" || type == ".py") files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace wd::forge
