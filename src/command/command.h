// Subcommands that register themselves, one a file:
//
//   Action declare(Arguments& arguments) {
//     auto folder = std::make_shared<std::string>();
//     arguments.add("CHECKPOINT_DIR", *folder, "The model's folder");
//     return [folder] { return show(*folder); };
//   }
//   const Command kShow("show", "Show a model", declare);
//
// Only command.cpp includes CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace wd {

// A name with no dashes is a required positional argument; "--name" is an option, or a flag if it sets a bool.
class Arguments {
 public:
  struct Argument {
    std::string name;
    std::variant<std::string*, std::vector<std::string>*, int*, double*, bool*> value;
    std::string help;
    std::vector<std::string> choices;
    bool required;
  };

  // `value` holds the default, and must live as long as the action.
  template <class T>
  void add(std::string name, T& value, std::string help, std::vector<std::string> choices = {}) {
    const bool positional = !name.starts_with('-');
    list_.push_back({std::move(name), &value, std::move(help), std::move(choices), positional});
  }
  template <class T>
  void add_required(std::string name, T& value, std::string help) {
    list_.push_back({std::move(name), &value, std::move(help), {}, true});
  }
  template <class T>
  void add_optional(std::string name, T& value, std::string help) {
    list_.push_back({std::move(name), &value, std::move(help), {}, false});
  }
  [[nodiscard]] const std::vector<Argument>& list() const { return list_; }

 private:
  std::vector<Argument> list_;
};

// Returns the exit status.
using Action = std::function<int()>;

struct Command {
  Command(const char* command_name, const char* command_help, Action (*declare_arguments)(Arguments&)) noexcept;
  const char* name;
  const char* help;
  Action (*declare)(Arguments&);
  const Command* next;
};

struct Program {
  const char* name;
  const char* help;
  const char* version;
};

constexpr int kBadCall = 2;

// Runs the subcommand that the arguments name. An exception becomes one line on stderr and status kBadCall.
int run_program(const Program& program, int argc, char** argv) noexcept;

}  // namespace wd
