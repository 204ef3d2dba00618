#pragma once

#include <string>

namespace wd {

// A text file's bytes as UTF-8 with no byte order mark. PowerShell and Notepad save UTF-16. `file` is for the error.
std::string to_utf8(std::string bytes, const std::string& file);

}  // namespace wd
