#pragma once

#include <string_view>

namespace wd::forge {

// A text file that is built into the program, by its name: the protocol, the schema or a kernel template.
std::string_view resource(std::string_view name);

}  // namespace wd::forge
