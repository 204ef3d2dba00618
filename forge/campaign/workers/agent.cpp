// Runs a coding agent as a command, once for each turn. It submits through `warpforge submit`, as a person would, so
// nothing that it says about its own results is believed.
#include "base/error.h"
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

class AgentWorker : public Worker {
 public:
  explicit AgentWorker(TeamConfig team) : team_(std::move(team)) {
    const std::optional<fs::path> program = find_program(team_.command.front());
    require(program.has_value(), "worker {}: the program {} was not found", team_.name, team_.command.front());
    team_.command.front() = fs::absolute(*program);  // it starts in another folder
  }

  std::string work(const Turn& turn) override {
    const fs::path folder = prepare_work_folder(turn.run, turn.worker);
    const ProcessResult result = run_process(spec_for(turn, folder));
    const std::string log = turn.run.secrets().redact(result.out);
    write_file(turn.run.folder() / "logs" / fmt::format("{}-{}.log", turn.worker.name, turn.worker.decision), log);
    submit_leftovers(turn, folder);
    const bool submitted = turn.run.ledger().worker(turn.worker.name).value_or(WorkerRecord{}).used > 0;
    if (result.ok() || submitted) return "";
    fail(ErrorKind::kDevice, "the agent {} and submitted nothing: {}", result.describe(),
         shorten(trim(log), kQuotedLogBytes));
  }

 private:
  [[nodiscard]] ProcessSpec spec_for(const Turn& turn, const fs::path& folder) const {
    ProcessSpec spec;
    spec.input = fmt::format(
        "{}\n{}\n## This turn\n\nYou are in your work folder, with up to {} attempts and {:g} minutes. Write "
        "`candidate.cu`, `.cpp`, `.py` or `.json`, judge it with `warpforge submit \"$WARPFORGE_RUN\" FILE --note "
        "\"the idea\"`, and iterate. Stay on this problem, and exit when you are done.\n",
        protocol_of(turn.run), read_text(folder / "TASK.md"), team_.attempts_per_turn, team_.turn_seconds / 60);
    write_file(folder / "PROMPT.md", spec.input);
    for (std::string word : team_.command) {
      word = replace_all(word, "{prompt_file}", (folder / "PROMPT.md").string());
      word = replace_all(word, "{work_dir}", folder.string());
      spec.argv.push_back(replace_all(word, "{run_dir}", turn.run.folder().string()));
    }
    spec.directory = folder;
    spec.environment["PATH"] = fs::canonical("/proc/self/exe").parent_path().string() + ":" + spec.environment["PATH"];
    spec.environment["WARPFORGE_RUN"] = turn.run.folder();
    spec.environment["WARPFORGE_WORKER"] = turn.worker.name;
    spec.timeout_seconds = team_.turn_seconds;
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
};

}  // namespace

std::unique_ptr<Worker> make_agent_worker(const TeamConfig& team) { return std::make_unique<AgentWorker>(team); }

}  // namespace wd::forge
