#include "forge/campaign/workers/agent_command.h"

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

Environment environment_for(const TeamConfig& team) {
  Environment environment = variables_named(team.env);
  for (const std::string& name : team.env)
    require(environment.contains(name), "{}: the variable {} is not set", team.name, name);
  environment.merge(variables_named({"PATH",
                                     "HOME",
                                     "USER",
                                     "LOGNAME",
                                     "SHELL",
                                     "LANG",
                                     "LC_ALL",
                                     "TERM",
                                     "TZ",
                                     "TMPDIR",
                                     "XDG_CONFIG_HOME",
                                     "XDG_CACHE_HOME",
                                     "LD_LIBRARY_PATH",
                                     "CXX",
                                     "CUDA_HOME",
                                     "CUDA_VISIBLE_DEVICES",
                                     "CUTLASS_DIR",
                                     "WARPFORGE_PYTHON",
                                     "WARPFORGE_CACHE",
                                     "WARPFORGE_SANDBOX",
                                     "WARPFORGE_LOAD"}));
  environment["PATH"] = fs::canonical("/proc/self/exe").parent_path().string() + ":" + environment["PATH"];
  return environment;
}

}  // namespace

AgentCommand::AgentCommand(TeamConfig team) : team_(std::move(team)), environment_(environment_for(team_)) {
  const std::optional<fs::path> program = find_program(team_.command.front());
  require(program.has_value(), "{}: the program {} was not found", team_.name, team_.command.front());
  team_.command.front() = fs::absolute(*program);  // it starts in another folder
}

ProcessSpec AgentCommand::spec(const Run& run, const fs::path& folder, const std::string& prompt) const {
  ProcessSpec spec;
  spec.input = prompt;
  write_file(folder / "PROMPT.md", prompt);
  for (std::string word : team_.command) {
    word = replace_all(word, "{prompt_file}", (folder / "PROMPT.md").string());
    word = replace_all(word, "{work_dir}", folder.string());
    spec.argv.push_back(replace_all(word, "{run_dir}", run.folder().string()));
  }
  spec.directory = folder;
  spec.environment = environment_;
  spec.environment["WARPFORGE_RUN"] = run.folder();
  spec.timeout_seconds = team_.turn_seconds;
  return spec;
}

}  // namespace wd::forge
