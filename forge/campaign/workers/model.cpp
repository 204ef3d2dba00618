// Holds one conversation with a model for each turn: the task, a candidate, its verdict, a better candidate.
#include <algorithm>

#include "base/error.h"
#include "forge/campaign/model/client.h"
#include "forge/campaign/model/extract.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/campaign/workers/worker.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::string_view kRequest =
    "\nReply with one sentence that names your idea, then the whole source in one fenced code block.\n";
constexpr std::size_t kQuotedBytes = 300;

// Why a reply holds no candidate, for the run's log and for the model.
struct Miss {
  std::string cause;
  std::string feedback;  // empty if the conversation cannot go on
};

Miss miss_in(const ModelReply& reply, const Endpoint& endpoint) {
  const std::string words = shorten(trim(reply.text), kQuotedBytes);
  if (reply.ending == ModelReply::Ending::kRefused) return {"the model refused: " + words, ""};
  if (reply.ending != ModelReply::Ending::kTruncated) {
    return {"the reply held no code: " + words, "Your reply held no complete fenced code block.\n"};
  }
  if (words.empty()) {
    return {
        fmt::format("the model spent its {} max_tokens on thinking; raise that, or lower effort", endpoint.max_tokens),
        "You ran out of tokens before you began your reply. Think less.\n"};
  }
  return {fmt::format("the reply was cut off at its {} max_tokens", endpoint.max_tokens),
          "Your reply was cut off at its token limit, so it was not compiled. Write a shorter one.\n"};
}

std::size_t size_of(const Prompt& prompt) {
  std::size_t size = prompt.system.size();
  for (const std::string& message : prompt.messages) size += message.size();
  return size;
}

class Conversation {
 public:
  explicit Conversation(const Turn& turn) : turn_(turn), protocol_(protocol_of(turn.run)) {
    for (const Source& document : references_for(turn.run, turn.track.language)) {
      references_ += fmt::format("\n# {}\n\n{}\n", document.path, document.content);
    }
  }

  void add(std::string reply, std::string feedback) {
    exchanges_.push_back(trim(reply).empty() ? "(nothing)" : std::move(reply));  // an empty message is refused
    exchanges_.push_back(std::move(feedback).append(kRequest));
  }

  // What gives way, in order: older exchanges, the references, the task's details, and the last exchange.
  [[nodiscard]] Prompt prompt(std::size_t max_bytes) const {
    Prompt prompt{protocol_ + references_, {task(kNoLimit)}};
    std::vector<std::string>& messages = prompt.messages;
    messages.insert(messages.end(), exchanges_.begin(), exchanges_.end());
    const auto room_for = [&](std::size_t size) {
      return size - std::min(size, size_of(prompt) - std::min(size_of(prompt), max_bytes));
    };
    while (size_of(prompt) > max_bytes && messages.size() > 3)
      messages.erase(messages.begin() + 1, messages.begin() + 3);
    prompt.system = protocol_ + references_.substr(0, room_for(references_.size()));
    if (size_of(prompt) > max_bytes) messages.front() = task(room_for(messages.front().size()));
    for (std::size_t i = 1; i < messages.size(); ++i) {
      messages[i] = shorten(messages[i], std::max(kShortestMessage, room_for(messages[i].size())));
    }
    return prompt;
  }

 private:
  static constexpr std::size_t kShortestMessage = 800;

  // As it stood when the turn began, so that a server can cache the conversation's opening.
  [[nodiscard]] std::string task(std::size_t max_bytes) const {
    if (max_bytes != kNoLimit) return task_for(turn_.run, turn_.track, max_bytes).append(kRequest);
    return whole_task_;
  }

  const Turn& turn_;
  std::string protocol_;
  std::string references_;
  std::string whole_task_ = task_for(turn_.run, turn_.track).append(kRequest);
  std::vector<std::string> exchanges_;  // replies and feedback, by turns
};

class ModelWorker : public Worker {
 public:
  explicit ModelWorker(const TeamConfig& team) : team_(team), client_(team.endpoint) {}

  std::string work(const Turn& turn) override {
    Conversation conversation(turn);
    proposed_ = false;
    last_miss_.clear();
    std::size_t max_bytes = (team_.endpoint.context_tokens - team_.endpoint.max_tokens) * kBytesPerToken;
    for (int round = 0; round < team_.attempts_per_turn && turn.run.ledger().run().exhausted().empty(); ++round) {
      const std::optional<ModelReply> reply = ask(turn, conversation, max_bytes);
      if (!reply) return "the protocol and the problem do not fit the model's context";
      const std::optional<std::string> feedback = feedback_for(turn, *reply);
      if (!feedback) break;
      conversation.add(reply->text, *feedback);
    }
    require(proposed_ || last_miss_.empty(), "no reply of this turn held a candidate: {}", last_miss_);
    return "";
  }

 private:
  // Nothing if even the shortest prompt overflows.
  std::optional<ModelReply> ask(const Turn& turn, const Conversation& conversation, std::size_t& max_bytes) {
    const auto spend = [&](std::int64_t tokens) { turn.run.ledger().add_tokens(turn.worker.name, tokens); };
    for (std::size_t refused = kNoLimit;;) {
      const Prompt prompt = conversation.prompt(max_bytes);
      if (size_of(prompt) >= refused) return std::nullopt;
      ModelReply reply = client_.complete(prompt, spend, turn.run.secrets(), turn.stop);
      if (reply.ending != ModelReply::Ending::kOverflow) {
        record(turn, prompt, reply);
        return reply;
      }
      refused = size_of(prompt);
      max_bytes = refused * 2 / 3;
    }
  }

  void record(const Turn& turn, const Prompt& prompt, const ModelReply& reply) {
    if (logged_turn_ != turn.worker.decision) log_.clear();
    logged_turn_ = turn.worker.decision;
    log_ += turn.run.secrets().redact(
        fmt::format("==== to the model\n{}\n==== from the model\n{}\n", prompt.messages.back(), reply.text));
    write_file(turn.run.folder() / "logs" / fmt::format("{}-{}.log", turn.worker.name, logged_turn_), log_);
  }

  // Nothing if the turn is over.
  std::optional<std::string> feedback_for(const Turn& turn, const ModelReply& reply) {
    try {
      std::optional<Proposal> proposal;
      if (reply.ending == ModelReply::Ending::kComplete) {
        proposal = extract_proposal(reply.text, turn.problem().definition, turn.run.target().device);
      }
      // Redacted before it is shortened, which could cut a secret in two.
      if (!proposal) return count(turn, miss_in({reply.ending, turn.run.secrets().redact(reply.text)}, team_.endpoint));
      const std::optional<Turn::Result> result = turn.submit(std::move(proposal->solution), std::move(proposal->note));
      proposed_ = true;
      if (result && result->repeat) turn.miss(fmt::format("the reply repeated attempt {}", result->attempt.id));
      if (!result || !result->attempt.settled() || result->attempt.stage == stage::kLost) return std::nullopt;
      if (turn.run.ledger().track(turn.track.id).state == track_state::kAccepted) return std::nullopt;
      return (result->repeat ? "That exact candidate was judged before. " : "") +
             feedback_on(turn.run, result->attempt);
    } catch (const Error& error) {
      return count(turn, {error.what(), fmt::format("Your candidate was refused: {}\n", error.what())});
    }
  }

  std::optional<std::string> count(const Turn& turn, const Miss& miss) {
    turn.miss(last_miss_ = miss.cause);
    return miss.feedback.empty() ? std::nullopt : std::optional(miss.feedback);
  }

  TeamConfig team_;
  ModelClient client_;
  bool proposed_ = false;  // in this turn
  std::string last_miss_;
  Id logged_turn_ = 0;
  std::string log_;
};

}  // namespace

std::unique_ptr<Worker> make_model_worker(const TeamConfig& team) { return std::make_unique<ModelWorker>(team); }

}  // namespace wd::forge
