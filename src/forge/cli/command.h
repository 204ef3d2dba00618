// Each file in this folder registers its subcommand:
//
//   Action declare(Arguments& arguments) {
//     auto folder = std::make_shared<std::string>();
//     arguments.add("RUN_DIR", *folder, "The run's folder");
//     return [folder] { return show(*folder); };
//   }
//   const Command kStatus("status", "Show a run's progress", declare);
//
// Only main.cpp includes CLI11, which is slow to compile.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

namespace wd::forge {

// A name with no dashes is a required positional argument; "--name" is an option, or a flag if it sets a bool.
class Arguments {
 public:
  struct Argument {
    std::string name;
    std::variant<std::string*, std::vector<std::string>*, int*, double*, bool*> value;
    std::string help;
    std::vector<std::string> choices;
  };

  // `value` holds the default, and must live as long as the action.
  template <class T>
  void add(std::string name, T& value, std::string help, std::vector<std::string> choices = {}) {
    list_.push_back({std::move(name), &value, std::move(help), std::move(choices)});
  }
  [[nodiscard]] const std::vector<Argument>& list() const { return list_; }

 private:
  std::vector<Argument> list_;
};

// Returns the exit status. An exception becomes one line on stderr and status 2.
using Action = std::function<int()>;

struct Command {
  Command(const char* command_name, const char* command_help, Action (*declare_arguments)(Arguments&)) noexcept;
  const char* name;
  const char* help;
  Action (*declare)(Arguments&);
  const Command* next;
};

// Stop is requested at the first SIGINT or SIGTERM after this is called; a second ends the program at once.
std::stop_token interruption();

}  // namespace wd::forge
