#include "forge/system/process.h"

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "base/error.h"
#include "forge/system/channel.h"
#include "forge/system/installation.h"
#include "forge/system/sandbox.h"
#include "forge/system/spawn.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

ProcessSpec shell(const std::string& script) {
  ProcessSpec spec;
  spec.argv = {"bash", "-c", script};
  return spec;
}

// The first number that the script writes to descriptor 3.
struct Announcing {
  explicit Announcing(ProcessSpec spec) {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
    const Descriptor near(ends[0]);
    const Descriptor far(ends[1]);
    spec.channel_fd = far.get();
    process = std::make_unique<Process>(spec);
    std::string text(32, '\0');
    EXPECT_GT(read(near.get(), text.data(), text.size()), 0);
    number = std::stoi(text);
  }
  std::unique_ptr<Process> process;
  int number = 0;
};

TEST(Process, PassesInputEnvironmentAndFolder) {
  const TempDir folder;
  ProcessSpec spec = shell("cat; echo $WORD $PWD; echo trouble >&2; exit 3");
  spec.input = "in ";
  spec.environment = {{"WORD", "a;b"}};
  spec.directory = folder.path();
  const ProcessResult result = run_process(spec);
  EXPECT_EQ(result.out, "in a;b " + folder.path().string() + "\n");
  EXPECT_EQ(result.err, "trouble\n");
  EXPECT_EQ(result.describe(), "exited with status 3");
}

TEST(Process, AMissingProgramIsNamed) {
  ProcessSpec spec;
  spec.argv = {"no-such-program"};
  EXPECT_THAT([&] { run_process(spec); }, ::testing::ThrowsMessage<Error>(HasSubstr("cannot run no-such-program")));
}

TEST(Process, KeepsBothEndsOfLongOutput) {
  ProcessSpec spec = shell("seq 100000");
  spec.kept_output_bytes = 100;
  EXPECT_THAT(run_process(spec).out, AllOf(StartsWith("1\n2\n"), HasSubstr("[...]"), EndsWith("99999\n100000\n")));
}

TEST(Process, EachLimitEndsIt) {
  ProcessSpec slow = shell("trap '' TERM; sleep 600");
  slow.timeout_seconds = 0.05;
  EXPECT_EQ(run_process(slow).ending, Ending::kTimedOut);
  ProcessSpec loud = shell("yes");
  loud.max_output_bytes = 100000;
  EXPECT_EQ(run_process(loud).ending, Ending::kOverOutput);
  ProcessSpec many = shell("for i in 1 2 3 4 5; do sleep 600 & done; wait");
  many.max_processes = 3;
  EXPECT_EQ(run_process(many).ending, Ending::kOverProcesses);
  const TempDir folder;
  ProcessSpec big = shell("exec head -c 2000 /dev/zero > file");
  big.directory = folder.path();
  big.max_file_bytes = 1000;
  EXPECT_FALSE(run_process(big).ok());
  EXPECT_EQ(fs::file_size(folder.path() / "file"), 1000);
}

TEST(Process, AStopRequestEndsIt) {
  const std::stop_source source;
  ProcessSpec spec = shell("sleep 600");
  spec.stop = source.get_token();
  Process process(spec);
  source.request_stop();
  EXPECT_EQ(process.wait().ending, Ending::kCancelled);
}

TEST(Process, OutlivesTheThreadThatStartedIt) {
  std::unique_ptr<Process> process;
  std::thread([&] { process = std::make_unique<Process>(shell("sleep 0.1; echo done")); }).join();
  EXPECT_EQ(process->wait().out, "done\n");
}

TEST(Process, AConfinedChildCannotLeaveItsGroup) {
  ProcessSpec spec = shell("setsid bash -c 'echo $$ >&3; exec sleep 600' & wait");
  spec.filter = Filter::kConfine;
  const Announcing started(spec);
  const pid_t group = getpgid(started.number);
  EXPECT_NE(group, started.number);
  started.process->freeze();
  EXPECT_EQ(usage_of_group(group).processes, 2);
  EXPECT_EQ(usage_of_group(group).awake, 0);
  started.process->kill();
  EXPECT_EQ(usage_of_group(group).processes, 0);
}

[[noreturn]] void die_with_a_frozen_group(const fs::path& record) {
  const Announcing started(shell("sleep 600 & trap '' HUP; sleep 600 & echo $$ >&3; wait"));
  write_file(record, std::to_string(started.number));
  started.process->freeze();
  raise(SIGKILL);
  std::abort();
}

TEST(ProcessDeathTest, TheWholeGroupDiesWithItsParent) {
  const TempDir folder;
  EXPECT_EXIT(die_with_a_frozen_group(folder.path() / "group"), ::testing::KilledBySignal(SIGKILL), "");
  const pid_t group = std::stoi(read_file(folder.path() / "group"));
  for (const auto deadline = after(20); usage_of_group(group).processes > 0 && Clock::now() < deadline;) usleep(2000);
  EXPECT_EQ(usage_of_group(group).processes, 0);
}

ProcessResult in_sandbox(const std::string& script, const std::vector<fs::path>& readable = {}) {
  const TempDir scratch;
  return unwrap(run_process(sandboxed({"bash", "-c", script}, {scratch.path(), readable, false})));
}

TEST(Sandbox, HidesTheEnvironment) {
  setenv("TEST_API_KEY", "hunter2", 1);
  EXPECT_THAT(in_sandbox("env").out, AllOf(HasSubstr("HOME="), Not(HasSubstr("hunter2"))));
}

// The kind is chosen once for each process, so this starts the other sandbox tests again.
TEST(Landlock, PassesTheSandboxTests) {
  ProcessSpec spec;
  spec.argv = {fs::read_symlink("/proc/self/exe"), "--gtest_filter=Sandbox.*"};
  spec.environment["WARPFORGE_SANDBOX"] = "landlock";
  const ProcessResult result = run_process(spec);
  if (contains(result.out, "no sandbox works")) GTEST_SKIP() << "needs Landlock";
  EXPECT_TRUE(result.ok()) << result.out;
}

TEST(Sandbox, IsFoundWithNoHelpFromThePath) {
  const std::vector<fs::path> fetched = fetched_places("apt/usr/bin/bwrap");
  if (sandbox_kind() != "bubblewrap" || !fs::exists(fetched.back()))
    GTEST_SKIP() << "needs the bubblewrap that make fetches";
  ProcessSpec spec;
  spec.argv = {fs::read_symlink("/proc/self/exe"), "--gtest_filter=Sandbox.ReportsSignals"};
  spec.environment = {{"PATH", "/usr/bin"}, {"WARPFORGE_SANDBOX", "bubblewrap"}};
  EXPECT_TRUE(run_process(spec).ok());
}

TEST(Sandbox, ReportsSignals) { EXPECT_THAT(in_sandbox("kill -SEGV $$").describe(), HasSubstr("Segmentation fault")); }

TEST(Sandbox, WritesOnlyToItsScratchFolder) {
  const TempDir folder;
  const fs::path shown = folder.path() / "shown";
  const fs::path hidden = folder.path() / "hidden";
  write_file(shown / "file", "shown");
  write_file(hidden / "file", "hidden");
  const auto script = [&](const char* text, const fs::path& path) {
    return in_sandbox(std::string(text) + (path / "file").string(), {shown});
  };
  EXPECT_EQ(in_sandbox("echo mine > file && cat file").out, "mine\n");
  EXPECT_EQ(script("cat ", shown).out, "shown");
  EXPECT_FALSE(script("cat ", hidden).ok());
  EXPECT_FALSE(script("echo changed > ", shown).ok());
  const fs::perms mode = fs::status(shown / "file").permissions();
  script("chmod 0 ", shown);
  script("truncate -s 0 ", shown);
  script("rm -f ", shown);
  EXPECT_EQ(fs::status(shown / "file").permissions(), mode);
  EXPECT_EQ(read_file(shown / "file"), "shown");
}

TEST(Sandbox, ALinkLeftByAnEarlierProgramLeadsNowhere) {
  const TempDir scratch;
  const TempDir outside;
  fs::create_directory_symlink(outside.path(), scratch.path() / "tmp");
  run_process(sandboxed({"touch", "tmp/file", "/tmp/file", "/dev/shm/file"}, {scratch.path(), {}, false}));
  EXPECT_TRUE(fs::is_empty(outside.path()));
}

TEST(Sandbox, CannotReachTheTestsOwnServer) {
  const Descriptor server(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(server.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(listen(server.get(), 4), 0);
  ASSERT_EQ(getsockname(server.get(), reinterpret_cast<sockaddr*>(&address), &size), 0);
  const std::string connect = "echo > /dev/tcp/127.0.0.1/" + std::to_string(ntohs(address.sin_port));
  EXPECT_TRUE(run_process(shell(connect)).ok());
  EXPECT_FALSE(in_sandbox(connect).ok());
  ProcessSpec without_namespaces = shell(connect);
  without_namespaces.filter = Filter::kConfine;
  EXPECT_FALSE(run_process(without_namespaces).ok());
}

}  // namespace
}  // namespace wd::forge
