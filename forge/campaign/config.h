// A run's config file: docs/forge-run.md lists every field.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "forge/campaign/ledger/records.h"
#include "forge/campaign/model/endpoint.h"
#include "forge/judge/judge.h"

namespace wd::forge {

struct TeamConfig {
  enum class Kind : std::uint8_t { kSearch, kModel, kAgent, kManual };
  Kind kind = Kind::kSearch;
  std::string name = "search";
  int count = 1;
  int attempts_per_turn = 1;
  int max_faults = 5;                 // in a row, before a worker retires
  std::vector<std::string> problems;  // only those whose names start so; empty: all
  std::uint64_t seed = 1;             // kSearch
  Endpoint endpoint;                  // kModel
  std::vector<std::string> command;   // kAgent
  std::vector<std::string> env;       // kAgent: the variables that it gets, besides a few plain ones
  double turn_seconds = 1800;         // kAgent
};

struct ExecutorConfig {
  enum class Kind : std::uint8_t { kLocal, kSlurm, kOffline };
  Kind kind = Kind::kLocal;
  std::string device = "auto";
  std::string arch = "sm_90a";  // kSlurm and kOffline
  std::string hardware;
  int parallel = 0;                        // 0: as suits the kind
  std::vector<std::string> gpus;           // kLocal
  JudgeOptions judge;                      // kLocal
  std::vector<std::string> sbatch;         // kSlurm
  std::vector<std::string> judge_command;  // kSlurm; empty: this program's batch-judge
  double poll_seconds = 5;                 // kSlurm
};

struct PlannerConfig {
  TeamConfig agent;  // kModel, or kAgent for a command
  int period = 16;   // outcomes between consultations
};

struct Config {
  Terms terms;
  std::vector<TeamConfig> teams = {TeamConfig{}};
  std::optional<PlannerConfig> planner;  // none: the rule alone
  ExecutorConfig executor;
  std::vector<std::string> languages;                       // none: any
  std::map<std::string, std::vector<fs::path>> references;  // by language, or "all"
  std::vector<fs::path> lessons;                            // the folders of earlier runs
  fs::path protocol;                                        // empty: the built-in one

  // The teams and the planning agent: all that may hold a secret.
  [[nodiscard]] std::vector<TeamConfig> callers() const;
};

// No text and no file give the defaults. Paths start at the file's folder. Throws wd::Error, naming the line and field.
Config parse_config(const std::string& text, const fs::path& file);

// The config that a run last started with. The ledger holds no URL's query and no extra_body, so where there were any,
// the file is read again. Throws if it has gone or changed.
Config resumed_config(const Terms& stored);

}  // namespace wd::forge
