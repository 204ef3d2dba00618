#include <cstdlib>

#include "forge/campaign/model/client.h"
#include "forge/campaign/model/extract.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/scripted_server.h"
#include "forge/campaign/support.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::ElementsAre;

constexpr const char* kKeyVariable = "WARPFORGE_TEST_CREDENTIAL";
constexpr const char* kKey = "made-up-for-this-test-0123";

std::string fenced(const std::string& source) { return "An idea.\n```cpp\n" + source + "```\n"; }

class ClientTest : public ::testing::Test {
 protected:
  ClientTest() {
    setenv(kKeyVariable, kKey, 1);
    endpoint_.model = "tiny";
    endpoint_.api_key_env = kKeyVariable;
  }

  ModelReply ask(std::vector<std::string> script) {
    server_.emplace(std::move(script));
    endpoint_.url = server_->url();
    TeamConfig team;
    team.endpoint = endpoint_;
    const auto pause = [&](double seconds, const std::stop_token&) {
      pauses_.push_back(seconds);
      return true;
    };
    return ModelClient(endpoint_, pause)
        .complete({"rules", {"task"}}, [&](std::int64_t count) { tokens_ += count; }, Secrets({team}), {});
  }

  Endpoint endpoint_;
  std::optional<ScriptedServer> server_;
  std::vector<double> pauses_;
  std::int64_t tokens_ = 0;
};

TEST_F(ClientTest, SpeaksOpenAi) {
  EXPECT_EQ(ask({openai_stream("Hello there")}).text, "Hello there");
  EXPECT_EQ(tokens_, 120);
  const std::string request = server_->requests().at(0);
  EXPECT_THAT(request, HasSubstr("POST /v1/chat/completions "));
  EXPECT_THAT(request, HasSubstr(std::string("Authorization: Bearer ") + kKey));
  EXPECT_THAT(request, HasSubstr(R"([{"role":"system","content":"rules"},{"role":"user","content":"task"}])"));
}

TEST_F(ClientTest, SpeaksAnthropic) {
  endpoint_.api = Endpoint::Api::kAnthropic;
  EXPECT_EQ(ask({anthropic_stream("Hello there", "a_reason_from_the_future")}).text, "Hello there");
  EXPECT_EQ(tokens_, 120);
  const std::string request = server_->requests().at(0);
  EXPECT_THAT(request, HasSubstr("POST /v1/messages "));
  EXPECT_THAT(request, HasSubstr(std::string("x-api-key: ") + kKey));
  EXPECT_THAT(request, HasSubstr(R"("system":[{"type":"text","text":"rules","cache_control":{"type":"ephemeral"}}])"));
  EXPECT_THAT(request, ::testing::EndsWith(R"("text":"task","cache_control":{"type":"ephemeral"}}]}]})"));
  endpoint_.effort = "high";
  ask({anthropic_stream("Hello there")});
  EXPECT_THAT(server_->requests().at(0),
              HasSubstr(R"("thinking":{"type":"adaptive"},"output_config":{"effort":"high"})"));
}

std::string response_of(const std::string& status, const std::string& part) {
  return fmt::format(
      R"({{"object": "response", "error": null, "status": {}, "usage": {{"input_tokens": 100, "output_tokens": 20}}, )"
      R"("output": [{{"type": "reasoning", "content": [{{"type": "reasoning_text", "text": "Hmm."}}]}}, )"
      R"({{"type": "message", "content": [{}]}}]}})",
      status, part);
}

TEST_F(ClientTest, SpeaksResponses) {
  endpoint_.api = Endpoint::Api::kResponses;
  endpoint_.effort = "low";
  const std::string whole = response_of(R"("completed")", R"({"type": "output_text", "text": "Hello"})");
  const std::string opening =
      "data: {\"type\": \"response.created\", \"response\": {\"status\": \"in_progress\"}}\n\n"
      "data: {\"type\": \"response.output_text.delta\", \"delta\": \"Hello\"}\n\n";
  const std::string stream = opening + R"(data: {"type": "response.completed", "response": )" + whole + "}\n\n";
  EXPECT_EQ(ask({http_answer(200, stream)}).text, "Hello");
  EXPECT_EQ(tokens_, 120);
  for (const char* part :
       {"POST /v1/responses ", R"("max_output_tokens":16000,"store":false,"prompt_cache_key":")",
        R"("reasoning":{"effort":"low"},"instructions":"rules","input":[{"role":"user","content":"task"}])"}) {
    EXPECT_THAT(server_->requests().at(0), HasSubstr(part));
  }
  EXPECT_EQ(ask({http_answer(200, opening), http_answer(200, whole)}).text, "Hello");
  EXPECT_EQ(pauses_.size(), 1);
  const std::string cut = response_of(R"("incomplete", "incomplete_details": {"reason": "max_output_tokens"})", "");
  EXPECT_EQ(ask({http_answer(200, cut)}).ending, ModelReply::Ending::kTruncated);
  EXPECT_EQ(ask({http_answer(200, response_of(R"("completed")", R"({"type": "refusal", "refusal": "No."})"))}).ending,
            ModelReply::Ending::kRefused);
}

TEST_F(ClientTest, TakesTheServersAdviceOnRetrying) {
  EXPECT_EQ(ask({http_error(404, "", "", "x-should-retry: true"), openai_stream("ok")}).text, "ok");
  EXPECT_THAT(error_of([&] { ask({http_error(500, "", "", "x-should-retry: false")}); }), HasSubstr("(try 1)"));
}

TEST_F(ClientTest, ReadsWholeAnswersAndEstimatesMissingCounts) {
  EXPECT_EQ(ask({http_answer(200, R"({"choices": [{"message": {"content": "A"}, "finish_reason": "stop"}]})")}).text,
            "A");
  EXPECT_GT(tokens_, 0);
  EXPECT_EQ(ask({http_answer(200, R"({"content": [{"type": "text", "text": "B"}], "stop_reason": "end_turn"})")}).text,
            "B");
}

TEST(Wire, TakesAHostABaseOrAWholeAddress) {
  const auto address = [](const std::string& url) {
    Endpoint endpoint;
    endpoint.url = url;
    endpoint.query = contains(url, "/x") ? "v=2" : "";
    return make_request(endpoint, {}, "", {}).url;
  };
  EXPECT_EQ(address("http://127.0.0.1:1/"), "http://127.0.0.1:1/v1/chat/completions");
  EXPECT_EQ(address("http://127.0.0.1:1/api/v4"), "http://127.0.0.1:1/api/v4/chat/completions");
  EXPECT_EQ(address("http://127.0.0.1:1/x/chat/completions"), "http://127.0.0.1:1/x/chat/completions?v=2");
}

TEST_F(ClientTest, BacksOffAndHonoursRetryAfter) {
  const ModelReply reply =
      ask({http_error(503, "unavailable_error", "Loading model"), http_error(529, "overloaded_error", ""),
           http_error(429, "rate_limit_error", "", "Retry-After: 7"), http_error(408, "", "", "retry-after-ms: 250"),
           http_answer(502, "<html>"), http_error(409, "", ""), openai_stream("ok")});
  EXPECT_EQ(reply.text, "ok");
  const auto about = [](double most) { return ::testing::DoubleNear(0.875 * most, 0.125 * most); };
  EXPECT_THAT(pauses_, ElementsAre(about(0.5), about(1), 7, 0.25, about(8), about(8)));
  EXPECT_EQ(tokens_, 120);
}

TEST_F(ClientTest, RetriesAStreamThatBreaksOffOrFailsOrFallsSilent) {
  const std::string whole = anthropic_stream("Hello there");
  const std::string half = whole.substr(0, whole.find("there"));
  const std::string failing =
      whole.substr(0, whole.find("event: content")) +
      "event: error\ndata: {\"type\": \"error\", \"error\": {\"type\": \"overloaded_error\"}}\n\n";
  endpoint_.timeout_seconds = 0.9;
  EXPECT_EQ(ask({half, failing, "", whole}).text, "Hello there");
  EXPECT_EQ(pauses_.size(), 3);
  EXPECT_GE(tokens_, 320) << "what broke off was paid for";
}

TEST_F(ClientTest, GivesUp) {
  endpoint_.retries = 2;
  EXPECT_THAT(error_of([&] { ask({http_error(500, "api_error", "boom")}); }),
              HasSubstr("500: api_error: boom (try 3)"));
  pauses_.clear();
  EXPECT_THROW(ask({http_error(429, "insufficient_quota", "pay")}), FinalFault);
  EXPECT_THROW(ask({http_error(404, "not_found_error", "no such model")}), FinalFault);
  EXPECT_THROW(ask({http_error(400, "invalid_request_error", "bad")}), Error);
  EXPECT_THAT(error_of([&] { ask({http_error(401, "auth", std::string("wrong key ") + kKey)}); }),
              HasSubstr("wrong key [redacted]"));
  EXPECT_TRUE(pauses_.empty());
}

TEST_F(ClientTest, LearnsTheServersDialect) {
  ask({http_error(400, "invalid_request_error", "Use 'max_completion_tokens' instead."),
       http_error(422, "", "Unknown field stream_options"), openai_stream("ok")});
  EXPECT_THAT(server_->requests().at(2), HasSubstr("\"max_completion_tokens\":16000"));
  EXPECT_THAT(server_->requests().at(2), Not(HasSubstr("stream_options")));
}

TEST_F(ClientTest, TellsTruncationFromOverflow) {
  EXPECT_EQ(ask({openai_stream("cut", "length")}).ending, ModelReply::Ending::kTruncated);
  EXPECT_EQ(ask({anthropic_stream("cut", "max_tokens")}).ending, ModelReply::Ending::kTruncated);
  EXPECT_EQ(ask({http_error(500, "exceed_context_size_error", "")}).ending, ModelReply::Ending::kOverflow);
  EXPECT_EQ(ask({http_error(400, "invalid_request_error", "prompt is too long")}).ending,
            ModelReply::Ending::kOverflow);
}

TEST_F(ClientTest, NeedsItsKey) {
  unsetenv(kKeyVariable);
  EXPECT_THAT(error_of([&] { ask({""}); }),
              HasSubstr("WARPFORGE_TEST_CREDENTIAL, which should hold the key, is not set"));
}

TEST(Extract, TakesTheLastWholeKernel) {
  const std::string reply = "<think>```\nvoid run(draft)\n```</think>\nTile it.\n" + fenced("void run(old)\n") +
                            "  ```c++\n  void run(new)\n  ```\n```sh\nnvcc a-long-command-line.cu\n```";
  const Proposal proposal = extract_proposal(reply, {}, Device::kCuda).value();
  EXPECT_EQ(proposal.solution.sources.at(0).content, "void run(new)\n");
  EXPECT_EQ(proposal.solution.language(), "cuda_cpp");
  EXPECT_EQ(proposal.note, "Tile it.");
  EXPECT_EQ(extract_proposal("```\nimport cutlass\ndef run(x): pass\n```", {}, Device::kCuda)->solution.language(),
            "cute_dsl");
  EXPECT_FALSE(extract_proposal("```cpp\nvoid run(", {}, Device::kCpu));
}

class ModelWorkerTest : public CampaignTest {
 protected:
  Conclusion converse(std::vector<std::string> script, const std::string& rest) {
    setenv(kKeyVariable, kKey, 1);
    server_.emplace(std::move(script));
    return run_with(fmt::format(
        R"({{"workers": [{{"kind": "model", "api": "openai", "url": "{}", "model": "m", "api_key_env": "{}"}}], {}}})",
        server_->url(), kKeyVariable, rest));
  }

  std::optional<ScriptedServer> server_;
};

TEST_F(ModelWorkerTest, MendsARealCompilerError) {
  options_.executor = make_executor;
  converse({openai_stream(fenced(replace_all(kDoubler, "2 * x[i]", "twice(x[i])"))), openai_stream(fenced(kDoubler))},
           R"("budget": {"attempts": 2})");
  EXPECT_THAT(server_->requests().at(0), HasSubstr("# Protocol"));
  EXPECT_THAT(server_->requests().at(0), HasSubstr("return x * 2"));
  EXPECT_THAT(server_->requests().at(1), HasSubstr("was not declared in this scope"));
  EXPECT_EQ(attempts().at(0).status, "COMPILE_ERROR");
  EXPECT_EQ(attempts().at(1).stage, stage::kBest);
  EXPECT_EQ(attempts().at(1).note, "An idea.");
}

TEST_F(ModelWorkerTest, NeverJudgesATruncatedReplyAndStopsAtItsTokenBudget) {
  const Conclusion conclusion = converse({openai_stream(fenced(kernel_taking(2)), "length"), openai_stream("Sorry."),
                                          openai_stream(fenced(kernel_taking(5)))},
                                         R"("budget": {"tokens": 300})");
  EXPECT_EQ(conclusion.reason, "the budget of 300 tokens is spent");
  ASSERT_EQ(server_->requests().size(), 3);
  EXPECT_THAT(server_->requests()[1], HasSubstr("cut off"));
  EXPECT_THAT(server_->requests()[2], HasSubstr("no complete fenced code block"));
  ASSERT_EQ(attempts().size(), 1);
  EXPECT_DOUBLE_EQ(attempts()[0].latency_ms, 5);
}

TEST_F(ModelWorkerTest, ShortensThePromptUntilItFitsOrCannot) {
  write_file(scratch_.path() / "guide.md", "A guide. " + std::string(30'000, 'x'));
  converse({http_error(400, "exceed_context_size_error", "")}, R"("references": {"all": ["guide.md"]})");
  const std::vector<std::string> requests = server_->requests();
  ASSERT_GT(requests.size(), 2);
  EXPECT_THAT(requests.front(), HasSubstr("A guide."));
  for (std::size_t i = 1; i < requests.size(); ++i) EXPECT_LT(requests[i].size(), requests[i - 1].size());
  EXPECT_THAT(requests.back(), HasSubstr("return x * 2"));
  EXPECT_THAT(events(), HasSubstr("unsolved: model: the protocol and the problem do not fit the model's context"));
}

TEST_F(ModelWorkerTest, AReplyWithNoCandidateCountsAndShowsItsCause) {
  const Conclusion conclusion =
      converse({anthropic_stream("", "max_tokens"), openai_stream("Sorry."), anthropic_stream("", "refusal")},
               R"("budget": {"attempts": 3})");
  EXPECT_TRUE(conclusion.gave_up);
  EXPECT_EQ(server_->requests().size(), 3);
  for (const char* cause : {"spent its 16000 max_tokens on thinking", "held no code: Sorry.", "the model refused"})
    EXPECT_THAT(events(), HasSubstr(cause));
}

TEST_F(ModelWorkerTest, LeavesNoSecretOnDiskAndStillResumes) {
  setenv(kKeyVariable, kKey, 1);
  const std::string leak = std::string("// ") + kKey + "\n";
  server_.emplace(std::vector{openai_stream(fenced(leak + kernel_taking(4))),
                              openai_stream(leak + fenced(kernel_taking(5))),
                              http_error(401, "auth", std::string(kKey) + " key=in-the-query in-the-body")});
  const std::string config =
      fmt::format(R"({{"workers": [{{"kind": "model", "api": "openai", "url": "{}?key=in-the-query", "model": "m",
      "api_key_env": "{}", "extra_body": {{"auth": ["in-the-body"]}}}}]}})",
                  server_->url(), kKeyVariable);
  EXPECT_TRUE(run_with(config).gave_up);
  EXPECT_THAT(server_->requests().at(0),
              ::testing::AllOf(HasSubstr("POST /v1/chat/completions?key=in-the-query "), HasSubstr("in-the-body")));
  EXPECT_THAT(events(), ::testing::AllOf(HasSubstr("quotes a key"), HasSubstr("retired: ")));
  EXPECT_DOUBLE_EQ(attempts().at(0).latency_ms, 5);
  forge::Run run(out_);
  write_report(run);
  for (const auto& entry : fs::recursive_directory_iterator(out_)) {
    for (const char* secret : {kKey, "in-the-query", "in-the-body"}) {
      EXPECT_FALSE(entry.is_regular_file() && contains(read_file(entry.path()), secret)) << entry.path();
    }
  }
  EXPECT_THAT(error_of([&] { resumed_config(run.ledger().run().terms); }), HasSubstr("pass --config"));
  write_file(scratch_.path() / "config.json", config);
  EXPECT_EQ(resumed_config(run.ledger().run().terms).teams.at(0).endpoint.query, "key=in-the-query");
}

}  // namespace
}  // namespace wd::forge
