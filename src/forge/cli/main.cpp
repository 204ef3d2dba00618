#include <CLI/CLI.hpp>

#include <semaphore.h>

#include <csignal>
#include <cstdio>
#include <map>
#include <thread>
#include <type_traits>

#include "forge/cli/command.h"

namespace wd::forge {
namespace {

constexpr int kBadCall = 2;
constexpr int kInterrupted = 130;

const Command*& first_command() {
  static const Command* first = nullptr;
  return first;
}

sem_t& interrupt_semaphore() {
  static sem_t semaphore;
  return semaphore;
}

std::stop_source& interrupt_source() {
  static std::stop_source source;
  return source;
}

void add_argument(CLI::App& app, const Arguments::Argument& argument) {
  const bool positional = !argument.name.starts_with('-');
  std::visit(
      [&](auto* value) {
        if constexpr (std::is_same_v<decltype(value), bool*>) {
          app.add_flag(argument.name, *value, argument.help);
        } else {
          CLI::Option* option = app.add_option(argument.name, *value, argument.help)->required(positional);
          if (!positional && *value != std::remove_pointer_t<decltype(value)>{}) option->capture_default_str();
          if (!positional) option->allow_extra_args(false);
          if (!argument.choices.empty()) option->check(CLI::IsMember(argument.choices));
        }
      },
      argument.value);
}

int run(int argc, char** argv) {
  CLI::App app("Judges and optimises GPU and CPU kernels.", "warpforge");
  app.set_version_flag("--version", "warpforge " WD_VERSION);
  app.require_subcommand(0, 1);
  std::map<std::string, const Command*> commands;
  for (const Command* command = first_command(); command != nullptr; command = command->next) {
    commands[command->name] = command;
  }
  std::map<std::string, Action> actions;
  for (const auto& [name, command] : commands) {
    Arguments arguments;
    actions[name] = command->declare(arguments);
    CLI::App* subcommand = app.add_subcommand(name, command->help);
    for (const auto& argument : arguments.list()) add_argument(*subcommand, argument);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadCall;
  }
  return actions.at(app.get_subcommands().front()->get_name())();
}

}  // namespace

Command::Command(const char* command_name, const char* command_help, Action (*declare_arguments)(Arguments&)) noexcept
    : name(command_name), help(command_help), declare(declare_arguments), next(std::exchange(first_command(), this)) {}

std::stop_token interruption() {
  static const std::stop_token token = [] {
    // A handler may not run stop callbacks, so it only wakes a thread that does.
    sem_init(&interrupt_semaphore(), 0, 0);
    std::thread([source = interrupt_source()] {
      while (sem_wait(&interrupt_semaphore()) != 0) {
      }
      source.request_stop();
    }).detach();
    struct sigaction action = {};
    action.sa_handler = [](int) { sem_post(&interrupt_semaphore()); };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
    return interrupt_source().get_token();
  }();
  return token;
}

}  // namespace wd::forge

int main(int argc, char** argv) {
  try {
    return wd::forge::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "warpforge: %s\n", error.what());
    return wd::forge::interrupt_source().stop_requested() ? wd::forge::kInterrupted : wd::forge::kBadCall;
  }
}
