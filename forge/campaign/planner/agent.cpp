#include "forge/campaign/planner/agent.h"

#include "base/error.h"
#include "forge/campaign/planner/consultation.h"
#include "forge/campaign/resources.h"
#include "forge/campaign/workers/worker.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kFullDetail = 5;
constexpr std::size_t kKeptReplyBytes = std::size_t{1} << 20;
constexpr std::size_t kQuotedBytes = 300;

}  // namespace

PlanningAgent::PlanningAgent(Run& run, const PlannerConfig& config) : run_(run), config_(config) {
  if (config.agent.kind == TeamConfig::Kind::kModel) {
    client_.emplace(config.agent.endpoint);
  } else {
    command_.emplace(config.agent);
  }
}

bool PlanningAgent::is_up_to_date() { return retired_ || seen_ == run_.ledger().outcomes(); }

void PlanningAgent::ask_for_last_word() {
  if (!last_word_.exchange(true)) run_.notify();
}

bool PlanningAgent::is_due() {
  if (!run_.ledger().run().exhausted().empty()) return false;
  const std::int64_t unseen = run_.ledger().outcomes() - seen_;
  const bool last_word = last_word_.exchange(false);
  return !has_begun() || unseen >= config_.period || (last_word && unseen != 0);
}

void PlanningAgent::work(const std::stop_token& stop) {
  if (!is_due()) seen_ = run_.ledger().outcomes();  // a budget is spent already
  while (!retired_ && run_.wait_until([&] { return is_due(); }, stop)) {
    const std::int64_t outcomes = run_.ledger().outcomes();
    consult(stop);
    seen_ = outcomes;
    run_.notify();
  }
}

void PlanningAgent::consult(const std::stop_token& stop) {
  try {
    follow_plan(run_, client_ ? ask_model(stop) : ask_command(stop));
    faults_ = 0;
  } catch (const std::exception& fault) {
    if (stop.stop_requested()) return;
    const bool last = ++faults_ >= config_.agent.max_faults || dynamic_cast<const FinalFault*>(&fault) != nullptr;
    run_.ledger().log(
        event_kind::kFault, 0, std::string(kPlannerName),
        fmt::format("{}the rule goes on alone: {}", last ? "retired: " : "", run_.secrets().redact(fault.what())));
    retired_ = last;
  }
}

std::string PlanningAgent::ask_model(const std::stop_token& stop) {
  const Endpoint& endpoint = config_.agent.endpoint;
  const auto room = static_cast<std::size_t>(endpoint.context_tokens - endpoint.max_tokens) * kBytesPerToken;
  const auto spend = [&](std::int64_t tokens) { run_.ledger().add_tokens("", tokens); };
  for (const std::size_t detail : {kFullDetail, std::size_t{1}, std::size_t{0}}) {
    const Prompt prompt = {std::string(resource("planning.md")), {standings_for_planner(run_, detail)}};
    if (detail > 0 && prompt.system.size() + prompt.messages.front().size() > room) continue;
    const ModelReply reply = client_->complete(prompt, spend, run_.secrets(), stop);
    if (reply.ending == ModelReply::Ending::kOverflow) continue;
    record(prompt.messages.front(), reply.text);
    require(reply.ending != ModelReply::Ending::kTruncated, "its reply was cut off at its {} max_tokens",
            endpoint.max_tokens);
    return reply.text;
  }
  fail(ErrorKind::kUnsupported, "the standings do not fit the model's context");
}

std::string PlanningAgent::ask_command(const std::stop_token& stop) {
  const TempDir folder;
  const std::string standings = standings_for_planner(run_, kFullDetail);
  write_file(folder.path() / "standings.json", standings);
  ProcessSpec spec = command_->spec(run_, folder.path(), std::string(resource("planning.md")) + "\n" + standings);
  spec.kept_output_bytes = kKeptReplyBytes;
  spec.stop = stop;
  const ProcessResult result = run_process(spec);
  record(standings, result.out + result.err);
  require(result.ok(), "it {}: {}", result.describe(), shorten(trim(run_.secrets().redact(result.err)), kQuotedBytes));
  return result.out;
}

void PlanningAgent::record(const std::string& standings, const std::string& reply) {
  write_file(
      run_.folder() / "logs" / fmt::format("{}.{}.log", kPlannerName, run_.ledger().last_event()),
      run_.secrets().redact(fmt::format("==== to the planner\n{}==== from the planner\n{}\n", standings, reply)));
}

}  // namespace wd::forge
