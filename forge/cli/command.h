// Each file in this folder registers its subcommand, as command/command.h shows.
#pragma once

#include <stop_token>

#include "command/command.h"

namespace wd::forge {

// Stop is requested at the first SIGINT or SIGTERM after this is called; a second ends the program at once.
std::stop_token interruption();

}  // namespace wd::forge
