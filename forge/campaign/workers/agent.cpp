// Runs a coding agent as a command, once for each turn. It submits through `warpforge submit`, as a person would, so
// nothing that it says about its own results is believed.
#include <algorithm>

#include "base/error.h"
#include "forge/campaign/workers/agent_command.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/campaign/workers/worker.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kKeptLogBytes = std::size_t{4} << 20;
constexpr std::size_t kQuotedLogBytes = 600;

std::vector<fs::path> candidates_in(const fs::path& folder) {
  std::vector<fs::path> files = solution_files(folder);
  std::erase_if(files, [](const fs::path& file) { return file.stem() != "candidate"; });
  return files;
}

// Run unattended, Claude Code refuses whatever it would have asked about, and Codex only reads, and only in a Git
// repository. So each is allowed to write its files and to submit them, unless its command already says what it may do.
void add_permissions(std::vector<std::string>& command) {
  const auto has = [&](std::initializer_list<std::string_view> options) {
    return std::ranges::any_of(command, [&](std::string_view word) {
      return std::ranges::count(options, word.substr(0, word.find('='))) > 0;
    });
  };
  const auto insert = [&](std::size_t at, const std::vector<std::string>& words) {
    command.insert(command.begin() + at, words.begin(), words.end());
  };
  const fs::path program = fs::path(command.front()).filename();
  if (program == "claude" && has({"-p", "--print"}) &&
      !has({"--permission-mode", "--allowedTools", "--allowed-tools", "--dangerously-skip-permissions"})) {
    insert(command.size(), {"--permission-mode", "acceptEdits", "--allowedTools",
                            "Bash(warpforge submit:*),Bash(warpforge status:*),Bash(warpforge next:*)"});
  }
  if (program != "codex" || command.size() < 2 || command[1] != "exec") return;
  if (!has({"--skip-git-repo-check"})) insert(2, {"--skip-git-repo-check"});
  if (!has({"--sandbox", "-s", "--full-auto", "--profile", "-p", "--dangerously-bypass-approvals-and-sandbox",
            "--yolo"})) {
    insert(2, {"--sandbox", "workspace-write", "--add-dir", "{run_dir}"});
  }
}

TeamConfig with_permissions(TeamConfig team) {
  add_permissions(team.command);
  return team;
}

class AgentWorker : public Worker {
 public:
  explicit AgentWorker(TeamConfig team) : team_(std::move(team)), command_(with_permissions(team_)) {}

  std::string work(const Turn& turn) override {
    const fs::path folder = prepare_work_folder(turn.run, turn.worker);
    const ProcessResult result = run_process(spec_for(turn, folder));
    const std::string log = turn.run.secrets().redact(result.out);
    write_file(turn.run.folder() / "logs" / fmt::format("{}-{}.log", turn.worker.name, turn.worker.decision), log);
    submit_leftovers(turn, folder);
    const bool submitted = turn.run.ledger().worker(turn.worker.name).value_or(WorkerRecord{}).used > 0;
    if (submitted || turn.stop.stop_requested() || !turn.run.ledger().run().exhausted().empty()) return "";
    const std::string cause = fmt::format("the agent {} and submitted nothing new: {}", result.describe(),
                                          shorten(trim(log), kQuotedLogBytes));
    turn.miss(cause);
    fail(ErrorKind::kDevice, "{}", cause);
  }

 private:
  [[nodiscard]] ProcessSpec spec_for(const Turn& turn, const fs::path& folder) const {
    const std::string prompt = fmt::format(
        "{}\n{}\n## This turn\n\nYou are in your work folder, with up to {} attempts and {:g} minutes. Write "
        "`candidate.cu`, `.cpp`, `.py` or `.json`, judge it with `warpforge submit {} FILE --note "
        "\"the idea\"`, and iterate. Stay on this problem, and exit when you are done.\n",
        protocol_of(turn.run), read_text(folder / "TASK.md"), team_.attempts_per_turn, team_.turn_seconds / 60,
        shell_quoted(turn.run.folder()));
    ProcessSpec spec = command_.spec(turn.run, folder, prompt);
    spec.environment["WARPFORGE_WORKER"] = turn.worker.name;
    spec.kept_output_bytes = kKeptLogBytes;
    spec.merge_output = true;
    spec.stop = turn.stop;
    return spec;
  }

  // An agent in a sandbox may be unable to reach the ledger. A file that it did submit is a repeat, which is free.
  static void submit_leftovers(const Turn& turn, const fs::path& folder) {
    for (const fs::path& file : candidates_in(folder)) {
      if (turn.stop.stop_requested()) return;
      try {
        turn.submit(load_solution(file, turn.problem().definition), "");
      } catch (const Error& error) {
        turn.run.ledger().log(event_kind::kFault, turn.track.id, turn.worker.name,
                              turn.run.secrets().redact(error.what()));
      }
    }
  }

  TeamConfig team_;
  AgentCommand command_;
};

}  // namespace

std::unique_ptr<Worker> make_agent_worker(const TeamConfig& team) { return std::make_unique<AgentWorker>(team); }

}  // namespace wd::forge
