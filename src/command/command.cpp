#include "command/command.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <cstdio>
#include <map>
#include <new>
#include <stdexcept>
#include <type_traits>

namespace wd {
namespace {

const Command*& first_command() {
  static const Command* first = nullptr;
  return first;
}

// CLI11 would read 010 as octal, and an empty value as 0.
std::string as_decimal(std::string& text) {
  const size_t sign = text.starts_with('-') ? 1 : 0;
  if (text.size() == sign || text.find_first_not_of("0123456789", sign) != std::string::npos) {
    return "'" + text + "' is not a whole number";
  }
  text.erase(sign, std::min(text.find_first_not_of('0', sign), text.size() - 1) - sign);
  return {};
}

void add_argument(CLI::App& app, const Arguments::Argument& argument) {
  std::visit(
      [&]<class T>(T* value) {
        if constexpr (std::is_same_v<T, bool>) {
          app.add_flag(argument.name, *value, argument.help);
        } else {
          CLI::Option* option = app.add_option(argument.name, *value, argument.help)->required(argument.required);
          if (!argument.required && *value != T{}) option->capture_default_str();
          if (argument.name.starts_with('-')) option->allow_extra_args(false);
          if (std::is_same_v<T, int>) option->transform(CLI::Validator(as_decimal, ""));
          if (!argument.choices.empty()) option->check(CLI::IsMember(argument.choices));
        }
      },
      argument.value);
}

std::map<std::string, Action> add_commands(CLI::App& app) {
  std::map<std::string, const Command*> by_name;
  for (const Command* command = first_command(); command != nullptr; command = command->next) {
    by_name[command->name] = command;
  }
  std::map<std::string, Action> actions;
  for (const auto& [name, command] : by_name) {
    Arguments arguments;
    actions[name] = command->declare(arguments);
    CLI::App* subcommand = app.add_subcommand(name, command->help);
    for (const auto& argument : arguments.list()) add_argument(*subcommand, argument);
  }
  return actions;
}

int parse_and_run(const Program& program, int argc, char** argv) {
  CLI::App app(program.help, program.name);
  app.set_version_flag("--version", std::string(program.name) + " " + program.version);
  app.require_subcommand(0, 1);
  const std::map<std::string, Action> actions = add_commands(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadCall;
  }
  const int status = actions.at(app.get_subcommands().front()->get_name())();
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  return status;
}

// Messages quote names from users' files, which must not break the line or drive the terminal.
void print_error(const Program& program, const char* message) {
  std::fprintf(stderr, "%s: ", program.name);
  for (const char* at = message; *at != '\0'; ++at) {
    const bool control = static_cast<unsigned char>(*at) < ' ' || *at == '\x7f';
    std::fputc(control ? ' ' : *at, stderr);
  }
  std::fputc('\n', stderr);
}

}  // namespace

Command::Command(const char* command_name, const char* command_help, Action (*declare_arguments)(Arguments&)) noexcept
    : name(command_name), help(command_help), declare(declare_arguments), next(std::exchange(first_command(), this)) {}

int run_program(const Program& program, int argc, char** argv) noexcept {
  try {
    return parse_and_run(program, argc, argv);
  } catch (const std::bad_alloc&) {
    print_error(program, "out of memory");
  } catch (const std::exception& error) {
    print_error(program, error.what());
  }
  return kBadCall;
}

}  // namespace wd
