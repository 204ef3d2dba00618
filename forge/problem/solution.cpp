#include "forge/problem/solution.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "forge/problem/json.h"
#include "forge/problem/problem.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxSources = 256;
constexpr std::size_t kMaxFlagBytes = 16384;

struct Language {
  std::string_view name;
  bool python;
  bool gpu;
};

constexpr std::array<Language, 11> kLanguages = {{
    {"pytorch", true, false},
    {"triton", true, true},
    {"cute_dsl", true, true},
    {"cutile", true, true},
    {"tilelang", true, true},
    {"cudnn_frontend", true, true},
    {"cuda_cpp", false, true},
    {"cutlass", false, true},
    {"cudnn", false, true},
    {"cublas", false, true},
    {"cpp", false, false},
}};

const Language* find_language(std::string_view name) {
  const auto* found = std::ranges::find(kLanguages, name, &Language::name);
  return found == kLanguages.end() ? nullptr : found;
}

bool is_identifier(const std::string& word) {
  const auto is_part = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !word.empty() && word.size() <= 200 && std::ranges::all_of(word, is_part);
}

// Each of these returns what is wrong, or nothing.
std::string check_languages(const Solution& solution) {
  if (solution.languages.empty()) return "there must be at least one language";
  for (const std::string& name : solution.languages) {
    const Language* language = find_language(name);
    if (language == nullptr) return fmt::format("unknown language \"{}\"", name);
    if (name == "cute_dsl" && solution.binding == Binding::kC) continue;  // compiled ahead of time
    if (language->python != (solution.binding == Binding::kPython)) return "Python and C++ languages cannot mix";
  }
  return "";
}

std::string check_sources(const Solution& solution) {
  if (solution.sources.size() > kMaxSources) return fmt::format("more than {} source files", kMaxSources);
  std::set<fs::path> files;
  for (const Source& source : solution.sources) {
    const fs::path path = fs::path(source.path).lexically_normal();
    if (!stays_inside(source.path) || !path.has_filename() || path == "." || source.path.size() > 200) {
      return fmt::format("the source path \"{}\" must be a file's, relative, short and without \"..\"", source.path);
    }
    if (!files.insert(path).second) return fmt::format("the source path \"{}\" occurs twice", source.path);
  }
  for (const fs::path& file : files) {
    for (fs::path folder = file.parent_path(); !folder.empty(); folder = folder.parent_path()) {
      if (files.contains(folder)) return fmt::format("\"{}\" is both a file and a folder", folder.string());
    }
  }
  return "";
}

std::string check_flags(const Solution& solution) {
  const std::size_t size =
      (join(solution.cflags, " ") + join(solution.cuda_cflags, " ") + join(solution.ld_flags, " ")).size();
  return size > kMaxFlagBytes ? fmt::format("the compile options are longer than {} bytes", kMaxFlagBytes) : "";
}

std::string check_entry(const Solution& solution) {
  if (!is_identifier(solution.entry_function)) return "the entry point must read \"file::function\"";
  if (std::ranges::find(solution.sources, solution.entry_file, &Source::path) == solution.sources.end()) {
    return fmt::format("the entry file \"{}\" is not among the sources", solution.entry_file);
  }
  return "";
}

// FlashInfer-Bench names one language, and has its own words for two.
std::vector<std::string> read_languages(const Field& spec) {
  if (spec["languages"] || !spec["language"]) return spec["languages"].texts();
  const std::string name = spec["language"].name();
  return {name == "python" ? "pytorch" : name == "cuda" ? "cuda_cpp" : name};
}

constexpr std::array<std::string_view, 4> kBindingNames = {"", "torch", "tvm-ffi", "c"};

Binding read_binding(const Field& spec, const Solution& solution) {
  const Field field = spec["binding"];
  const Language* first = solution.languages.empty() ? nullptr : find_language(solution.languages[0]);
  if (solution.uses("cute_dsl") && field.text_or("") == "c") return Binding::kC;
  if (first == nullptr || first->python) return Binding::kPython;
  if (!field) return !spec["languages"] ? Binding::kTvmFfi : first->gpu ? Binding::kTorch : Binding::kC;
  const auto* found = std::ranges::find(kBindingNames, field.name());
  if (found == kBindingNames.end()) field.reject(fmt::format("expected torch, tvm-ffi or c, found {}", field.json()));
  return static_cast<Binding>(found - kBindingNames.begin());
}

// How many parameters without a default follow `opening`, which ends in a parenthesis.
std::size_t required_parameters(std::string_view source, std::string_view opening) {
  const std::size_t start = source.find(opening);
  if (start == std::string_view::npos) return 0;
  std::string outermost;
  int depth = 0;
  bool in_comment = false;
  for (const char c : source.substr(start + opening.size())) {
    in_comment = c == '#' || (in_comment && c != '\n');
    if (in_comment) continue;
    depth += static_cast<int>(c == '(' || c == '[') - static_cast<int>(c == ')' || c == ']');
    if (depth < 0) break;
    if (depth == 0) outermost += c;
  }
  return std::ranges::count_if(split(outermost, ','), [](const std::string& parameter) {
    return !trim(parameter).empty() && parameter.find_first_of("=*/") == std::string::npos;
  });
}

std::string python_language(const std::string& source) {
  const auto imports = [&](const std::string& module) {
    return contains(source, "import " + module) || contains(source, "from " + module);
  };
  if (imports("cutlass")) return "cute_dsl";
  if (imports("cuda.tile")) return "cutile";
  return imports("triton") ? "triton" : "pytorch";
}

// Those named by #include "..." that lie in the bare source's folder or under it.
void add_included_headers(Solution& solution, const fs::path& folder) {
  for (std::size_t i = 0; i < solution.sources.size() && i < kMaxSources; ++i) {
    for (const std::string& line : split(solution.sources[i].content, '\n')) {
      const std::vector<std::string> parts = split(line, '"');
      if (parts.size() < 3 || trim(parts[0]) != "#include") continue;
      const fs::path header = (fs::path(solution.sources[i].path).parent_path() / parts[1]).lexically_normal();
      const bool known = std::ranges::find(solution.sources, header.string(), &Source::path) != solution.sources.end();
      const bool is_header = contains(header.extension().string(), "h");
      if (known || !is_header || !stays_inside(header) || !fs::is_regular_file(folder / header)) continue;
      solution.sources.push_back({header, read_text(folder / header)});
    }
  }
}

}  // namespace

bool Solution::uses(std::string_view language) const {
  return std::ranges::find(languages, language) != languages.end();
}

bool Solution::needs_gpu() const {
  return std::ranges::any_of(kLanguages, [&](const Language& known) { return known.gpu && uses(known.name); });
}

std::string Solution::language() const {
  const auto found = std::ranges::find_if(languages, [](const std::string& one) { return one != "pytorch"; });
  return found == languages.end() ? "pytorch" : *found;
}

void validate(const Solution& solution) {
  for (const auto check : {check_languages, check_sources, check_flags, check_entry}) {
    const std::string fault = check(solution);
    require(fault.empty(), "solution {}: {}", solution.name, printable(fault));
  }
}

Solution parse_solution(const std::string& json, const std::string& origin) {
  const Field root = Field::parse(json, origin);
  const Field spec = root["spec"];
  const auto reject_if = [](const Field& field, const std::string& fault) {
    if (!fault.empty()) field.reject(fault);
  };
  Solution solution;
  solution.name = root["name"].name();
  solution.definition = root["definition"].text();
  solution.author = root["author"].text_or("");
  solution.description = root["description"].text_or("");
  solution.languages = read_languages(spec);
  solution.binding = read_binding(spec, solution);
  reject_if(spec[spec["language"] ? "language" : "languages"], check_languages(solution));
  if (spec["target_hardware"]) solution.target_hardware = spec["target_hardware"].texts();
  solution.dependencies = spec["dependencies"].texts();
  solution.destination_passing = spec["destination_passing_style"].boolean_or(true);
  const Field options = spec["compile_options"];
  solution.cflags = options["cflags"].texts();
  solution.cuda_cflags = options["cuda_cflags"].texts();
  solution.ld_flags = options["ld_flags"].texts();
  // The format's default, which applies only where the options are present.
  if (options && !options["cuda_cflags"]) solution.cuda_cflags = {"-O3", "--use_fast_math"};
  reject_if(options, check_flags(solution));
  for (const Field& source : root["sources"].items()) {
    solution.sources.push_back({source["path"].name(), source["content"].text()});
  }
  reject_if(root["sources"], check_sources(solution));
  const std::string entry = spec["entry_point"].text();
  const std::size_t colons = entry.rfind("::");
  solution.entry_file = entry.substr(0, colons);
  solution.entry_function = colons == std::string::npos ? "" : entry.substr(colons + 2);
  reject_if(spec["entry_point"], check_entry(solution));
  return solution;
}

Solution solution_from_source(Source source, const Definition& definition) {
  Solution solution;
  solution.name = fs::path(source.path).stem();
  solution.definition = definition.name;
  solution.author = "unknown";
  solution.entry_file = source.path;
  const fs::path extension = fs::path(source.path).extension();
  if (extension == ".py") {
    solution.languages = {python_language(source.content)};
    solution.destination_passing = required_parameters(source.content, "def run(") > definition.inputs.size();
  } else {
    require(extension == ".cu" || extension == ".cpp" || extension == ".cc" || extension == ".cxx",
            "{}: expected a solution.json, or a .cu, .cpp or .py source", source.path);
    solution.languages = {extension == ".cu" ? "cuda_cpp" : "cpp"};
    solution.binding = contains(source.content, "PYBIND11_MODULE") ? Binding::kTorch : Binding::kC;
    solution.destination_passing = solution.binding == Binding::kC || contains(source.content, "void run(");
  }
  solution.sources.push_back(std::move(source));
  validate(solution);
  return solution;
}

Solution load_solution(const fs::path& path, const Definition& definition) {
  std::string text = read_text(path);
  if (path.extension() == ".json") return parse_solution(text, path.string());
  Solution solution = solution_from_source({path.filename(), std::move(text)}, definition);
  if (solution.binding != Binding::kPython) add_included_headers(solution, path.parent_path());
  const fs::path script = fs::path(path).replace_extension(".py");
  if (path.extension() == ".cpp" && is_exported_ahead(script)) {
    solution.languages = {"cute_dsl"};
    solution.sources.push_back({script.filename(), read_text(script)});
  }
  return solution;
}

bool is_exported_ahead(const fs::path& script) {
  const fs::path entry = fs::path(script).replace_extension(".cpp");
  return script.extension() == ".py" && fs::is_regular_file(script) && fs::is_regular_file(entry) &&
         contains(read_text(entry), fmt::format("#include \"{}.h\"", script.stem().string()));
}

Solution reference_solution(const Definition& definition) {
  Solution solution = solution_from_source({"reference.py", definition.reference}, definition);
  solution.languages = {"pytorch"};
  solution.destination_passing = false;
  return solution;
}

std::string to_json(const Solution& solution) {
  Json spec = {{"languages", solution.languages},
               {"target_hardware", solution.target_hardware},
               {"entry_point", solution.entry_file + "::" + solution.entry_function},
               {"dependencies", solution.dependencies},
               {"destination_passing_style", solution.destination_passing}};
  if (solution.binding != Binding::kPython) {
    spec["binding"] = kBindingNames.at(static_cast<std::size_t>(solution.binding));
    spec["compile_options"] = {
        {"cflags", solution.cflags}, {"cuda_cflags", solution.cuda_cflags}, {"ld_flags", solution.ld_flags}};
  }
  Json root = {{"name", solution.name}, {"definition", solution.definition}, {"author", solution.author}};
  if (!solution.description.empty()) root["description"] = solution.description;
  root["spec"] = spec;
  root["sources"] = Json::array();
  for (const Source& source : solution.sources) {
    root["sources"].push_back({{"path", source.path}, {"content", source.content}});
  }
  return dump(root, 2) + "\n";
}

std::string digest_of(const Solution& solution) {
  Solution essence = solution;
  essence.name = essence.definition = essence.author = essence.description = "";
  essence.target_hardware = essence.dependencies = {};
  // JSON would blur bytes that are not UTF-8.
  for (Source& source : essence.sources) source.content = sha256(source.content);
  return sha256(to_json(essence));
}

}  // namespace wd::forge
