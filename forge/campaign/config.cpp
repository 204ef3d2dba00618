#include "forge/campaign/config.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "forge/campaign/run.h"
#include "forge/problem/json.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr int kVersion = 1;
constexpr int kMaxThreads = 1024;
constexpr double kMaxSeconds = 1e9;
constexpr double kPlanningSeconds = 600;
constexpr int kMaxCount = 1'000'000'000;
constexpr const char* kWithheld = "withheld-from-the-ledger";

// An object that refuses the members nobody asks for: a misspelt budget must not mean no budget.
class Section {
 public:
  explicit Section(Field field) : field_(std::move(field)) {}

  Field operator[](const std::string& name) {
    known_.push_back(name);
    return field_[name];
  }

  template <class T>
  void number(const std::string& name, T& value, double least, double most) {
    const Field member = (*this)[name];
    if (!member) return;
    if (member.number() < least || member.number() > most) {
      member.reject(fmt::format("expected a number from {} to {}, found {}", least, most, member.json()));
    }
    value = static_cast<T>(std::is_integral_v<T> ? static_cast<double>(member.count()) : member.number());
  }

  void text(const std::string& name, std::string& value) { value = (*this)[name].text_or(value); }

  void finish() const {
    if (!field_) return;
    for (const Field& member : field_.members()) {
      if (std::ranges::find(known_, member.key()) == known_.end()) {
        member.reject("unknown field; expected one of " + join(known_, ", "));
      }
    }
  }

 private:
  Field field_;
  std::vector<std::string> known_;
};

// The index of the field's text among `names`.
std::size_t one_of(const Field& field, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, field.text());
  if (found == names.end()) field.reject(fmt::format("expected {}, found {}", join(names, " or "), field.json()));
  return found - names.begin();
}

std::string read_language(const Field& field, const std::string& name) {
  Solution probe;
  probe.languages = {name};
  if (!probe.needs_gpu() && name != "cpp" && name != "pytorch") {
    field.reject(fmt::format("unknown language \"{}\"; try cuda_cpp, cute_dsl or cpp", name));
  }
  return name;
}

std::string read_variable_name(const Field& field) {
  const auto in_name = [](unsigned char c) { return std::isupper(c) != 0 || std::isdigit(c) != 0 || c == '_'; };
  if (!std::ranges::all_of(field.name(), in_name)) {
    field.reject("expected the NAME of an environment variable, in capitals, and not the key itself");
  }
  return field.name();
}

Endpoint read_endpoint(Section& section) {
  Endpoint endpoint;
  endpoint.api = static_cast<Endpoint::Api>(one_of(section["api"], {"openai", "anthropic", "openai-responses"}));
  const Field url = section["url"];
  endpoint.url = url.name();
  if (const std::size_t mark = endpoint.url.find('?'); mark != std::string::npos) {
    endpoint.query = endpoint.url.substr(mark + 1);
    endpoint.url.resize(mark);
  }
  if (!endpoint.url.starts_with("http://") && !endpoint.url.starts_with("https://")) {
    url.reject("must start with http:// or https://");
  }
  if (contains(split(endpoint.url, '/').at(2), "@")) url.reject("must hold no password: use api_key_env");
  endpoint.model = section["model"].name();
  if (const Field key = section["api_key_env"]; key && !key.text().empty())
    endpoint.api_key_env = read_variable_name(key);
  section.text("effort", endpoint.effort);
  section.number("max_tokens", endpoint.max_tokens, 1, kMaxCount);
  const Field context = section["context_tokens"];
  endpoint.context_tokens = context ? context.count() : endpoint.context_tokens;
  if (endpoint.context_tokens <= endpoint.max_tokens) {
    context.reject(fmt::format("must be more than max_tokens, which is {}", endpoint.max_tokens));
  }
  endpoint.stream = section["stream"].boolean_or(endpoint.stream);
  section.number("retries", endpoint.retries, 0, 100);
  section.number("timeout_seconds", endpoint.timeout_seconds, 0.001, kMaxSeconds);
  section.text("anthropic_version", endpoint.anthropic_version);
  if (const Field extra = section["extra_body"]) {
    endpoint.extra_body = extra.json();
    if (!endpoint.extra_body.starts_with('{')) extra.reject("expected an object");
  }
  return endpoint;
}

void read_command(Section& section, TeamConfig& team) {
  const Field command = section["command"];
  team.command = command.texts();
  if (team.command.empty()) command.reject("expected the program and its arguments, as a list");
  if (const Field env = section["env"])
    std::ranges::transform(env.items(), std::back_inserter(team.env), read_variable_name);
  section.number("turn_seconds", team.turn_seconds, 0.001, kMaxSeconds);
}

TeamConfig read_planning_agent(const Field& field) {
  Section section(field);
  TeamConfig agent;
  agent.name = kPlannerName;
  agent.turn_seconds = kPlanningSeconds;
  if (one_of(section["kind"], {"model", "command"}) == 0) {
    agent.kind = TeamConfig::Kind::kModel;
    agent.endpoint = read_endpoint(section);
  } else {
    agent.kind = TeamConfig::Kind::kAgent;
    read_command(section, agent);
  }
  section.number("max_faults", agent.max_faults, 1, kMaxCount);
  section.finish();
  return agent;
}

TeamConfig read_team(const Field& field) {
  using Kind = TeamConfig::Kind;
  Section section(field);
  TeamConfig team;
  const Field kind = section["kind"];
  team.kind = static_cast<Kind>(one_of(kind, {"search", "model", "agent", std::string(kManualTeam)}));
  team.name = kind.text();
  if (team.kind == Kind::kManual) {
    team.count = 0;
    section.finish();
    return team;
  }
  const Field name = section["name"];
  team.name = name.text_or(team.name);
  if (!is_worker_name(team.name) || team.name == kManualTeam) name.reject(kWorkerNameRule);
  section.number("count", team.count, 1, kMaxThreads);
  section.number("max_faults", team.max_faults, 1, kMaxCount);
  team.problems = section["problems"].texts();
  if (team.kind == Kind::kSearch) {
    section.number("seed", team.seed, 0, kMaxCount);
  } else {
    team.attempts_per_turn = team.kind == Kind::kModel ? 4 : 8;
    section.number("attempts_per_turn", team.attempts_per_turn, 1, kMaxCount);
  }
  if (team.kind == Kind::kModel) team.endpoint = read_endpoint(section);
  if (team.kind == Kind::kAgent) read_command(section, team);
  section.finish();
  return team;
}

std::vector<TeamConfig> read_teams(const Field& field) {
  std::vector<TeamConfig> teams;
  std::set<std::string> names;
  for (const Field& item : field.items()) {
    teams.push_back(read_team(item));
    if (!names.insert(teams.back().name).second) {
      item.reject(fmt::format("two entries are named \"{}\": give each its own name", teams.back().name));
    }
  }
  return teams;
}

void read_local(Section& section, ExecutorConfig& executor) {
  if (const Field gpus = section["gpus"]) {
    for (const Field& gpu : gpus.items()) {
      if (std::ranges::count(executor.gpus, gpu.text_or_number()) > 0) gpu.reject("this GPU is listed twice");
      executor.gpus.push_back(gpu.text_or_number());
    }
    if (executor.device == "cpu") gpus.reject("the device is the CPU");
  }
  JudgeOptions& judge = executor.judge;
  judge.counters = section["counters"].boolean_or(true);
  judge.compiled_baseline = section["compiled_baseline"].boolean_or(judge.compiled_baseline);
  section.number("timing_seconds", judge.timing_seconds, 0, kMaxSeconds);
  section.number("wait_seconds", judge.wait_seconds, 0, kMaxSeconds);
  section.number("timeout_seconds", judge.timeout_seconds, 0.001, kMaxSeconds);
}

ExecutorConfig read_executor(const Field& field) {
  using Kind = ExecutorConfig::Kind;
  Section section(field);
  ExecutorConfig executor;
  if (const Field kind = section["kind"])
    executor.kind = static_cast<Kind>(one_of(kind, {"local", "slurm", "offline"}));
  std::vector<std::string> devices = {"cuda", "cpu"};
  if (executor.kind == Kind::kLocal) devices.insert(devices.begin(), "auto");
  const Field device = section["device"];
  executor.device = devices.at(device ? one_of(device, devices) : 0);
  section.text("hardware", executor.hardware);
  section.number("parallel", executor.parallel, 1, kMaxThreads);
  if (executor.kind == Kind::kLocal) {
    read_local(section, executor);
  } else {
    section.text("arch", executor.arch);
  }
  if (executor.kind == Kind::kSlurm) {
    const Field sbatch = section["sbatch"];
    // Either way no other job shares the device while it is timed.
    executor.sbatch = {executor.device == "cuda" ? "--gpus=1" : "--exclusive"};
    if (sbatch) executor.sbatch = sbatch.texts();
    executor.judge_command = section["judge_command"].texts();
    section.number("poll_seconds", executor.poll_seconds, 0.01, 3600);
  }
  section.finish();
  return executor;
}

void read_terms(Section& root, Config& config) {
  Terms& terms = config.terms;
  Section budget(root["budget"]);
  budget.number("attempts", terms.budget.attempts, 1, kMaxCount);
  budget.number("seconds", terms.budget.seconds, 0.001, kMaxSeconds);
  budget.number("tokens", terms.budget.tokens, 1, 1e15);
  budget.finish();
  Section planner(root["planner"]);
  planner.number("near_bound", terms.policy.near_bound, 0.01, 2);
  planner.number("patience", terms.policy.patience, 1, kMaxCount);
  planner.number("min_gain", terms.policy.min_gain, 0, 1);
  planner.number("min_attempts", terms.policy.min_attempts, 0, kMaxCount);
  planner.number("max_pending", terms.policy.max_pending, 1, kMaxCount);
  PlannerConfig planning;
  planner.number("period", planning.period, 1, kMaxCount);
  if (const Field agent = planner["agent"]) {
    planning.agent = read_planning_agent(agent);
    config.planner = std::move(planning);
  }
  planner.finish();
}

void read_languages(Section& root, const fs::path& folder, Config& config) {
  if (const Field languages = root["languages"]) {
    for (const Field& item : languages.items()) config.languages.push_back(read_language(item, item.text()));
  }
  const Field references = root["references"];
  if (!references) return;
  for (const Field& member : references.members()) {
    const std::string language = member.key() == "all" ? "all" : read_language(member, member.key());
    for (const std::string& path : member.texts()) config.references[language].push_back(folder / path);
  }
}

// For a config that has been read without fault.
std::string without_secrets(const std::string& text) {
  Json root = Json::parse(text);
  bool changed = false;
  const auto withhold = [&](Json& worker) {
    const std::string url = worker.value("url", "");
    const bool has_body = worker.contains("extra_body") && !worker["extra_body"].empty();
    if (contains(url, "?")) worker["url"] = url.substr(0, url.find('?') + 1) + kWithheld;
    if (has_body) worker["extra_body"] = {{kWithheld, true}};
    changed = changed || has_body || contains(url, "?");
  };
  for (Json& worker : root["workers"]) withhold(worker);
  const Json::json_pointer agent("/planner/agent");
  if (root.contains(agent) && root[agent].is_object()) withhold(root[agent]);
  return changed ? dump(root, 2) : text;
}

}  // namespace

std::vector<TeamConfig> Config::callers() const {
  std::vector<TeamConfig> all = teams;
  if (planner) all.push_back(planner->agent);
  return all;
}

Config parse_config(const std::string& text, const fs::path& file) {
  Config config;
  if (text.empty() && file.empty()) return config;
  config.terms.config_file = fs::absolute(file);
  const fs::path folder = fs::absolute(file).parent_path();
  const Field document = Field::parse(text, file.string());
  if (!document) document.reject("expected an object");
  Section root(document);
  if (const Field version = root["version"]; version && version.count() != kVersion) {
    version.reject(fmt::format("this warpforge reads version {}", kVersion));
  }
  if (const Field workers = root["workers"]) config.teams = read_teams(workers);
  config.executor = read_executor(root["executor"]);
  read_terms(root, config);
  read_languages(root, folder, config);
  if (const Field protocol = root["protocol"]) config.protocol = folder / protocol.name();
  for (const std::string& earlier : root["lessons"].texts()) config.lessons.push_back(folder / earlier);
  root.finish();
  config.terms.config = without_secrets(text);
  return config;
}

Config resumed_config(const Terms& stored) {
  Config config = parse_config(stored.config, stored.config_file);
  if (config.terms.config == stored.config && !contains(stored.config, kWithheld)) return config;
  if (fs::exists(stored.config_file)) {
    Config on_disk = parse_config(read_text(stored.config_file), stored.config_file);
    if (on_disk.terms.config == config.terms.config) return on_disk;
  }
  require(!contains(stored.config, kWithheld),
          "{}: it has gone or changed, and the ledger keeps no URL's query or extra_body; pass --config",
          stored.config_file);
  config.terms.config = stored.config;  // the only copy
  return config;
}

}  // namespace wd::forge
