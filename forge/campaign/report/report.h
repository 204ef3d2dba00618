#pragma once

#include <string>

#include "forge/campaign/report/publish.h"
#include "forge/campaign/report/summary.h"
#include "forge/campaign/run.h"

namespace wd::forge {

// Writes both CSV files, best/, the page and `files` into the run's folder, and returns the page's path.
fs::path write_report(Run& run, Files files = {});

// One file that loads nothing and runs no script.
std::string report_page(Run& run, const Summary& summary);

// Quoted where needed. A spreadsheet would run text that opens like a formula, so that gets an apostrophe.
std::string csv_cell(std::string text);

}  // namespace wd::forge
