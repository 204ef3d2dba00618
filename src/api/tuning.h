#pragma once

namespace wd {

// Throws what went wrong with the table that was loaded with the library, until wd_load_tuning_table replaces it.
void require_tuning_table();

}  // namespace wd
