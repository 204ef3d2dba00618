#include "forge/campaign/model/extract.h"

#include <algorithm>

#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Block {
  std::string tag;
  std::string code;
};

struct Markdown {
  std::string opening;  // the first line of prose
  std::vector<Block> blocks;
};

std::size_t backticks(std::string_view line) { return std::min(line.size(), line.find_first_not_of('`')); }

Markdown parse_markdown(const std::string& text) {
  Markdown markdown;
  Block block;
  std::size_t fence = 0;
  std::size_t indent = 0;
  for (const std::string& line : split(text, '\n')) {
    const std::string_view bare = trim(line);
    if (fence == 0 && backticks(bare) >= 3) {
      fence = backticks(bare);
      indent = line.find('`');
      block = {std::string(trim(bare.substr(fence))), ""};
    } else if (fence == 0) {
      if (markdown.opening.empty()) markdown.opening = bare;
    } else if (backticks(bare) == bare.size() && bare.size() >= fence) {
      fence = 0;
      markdown.blocks.push_back(block);
    } else {
      block.code.append(line, std::min({indent, line.find_first_not_of(' '), line.size()})).append("\n");
    }
  }
  return markdown;
}

bool is_solution_json(const Block& block) {
  return trim(block.code).starts_with('{') && contains(block.code, "\"sources\"");
}

bool defines_run(const Block& block) {
  return contains(block.code, "def run(") || contains(block.code, "void run(") ||
         contains(block.code, "PYBIND11_MODULE") || is_solution_json(block);
}

}  // namespace

std::optional<Proposal> extract_proposal(const std::string& reply, const Definition& definition, Device device) {
  // Some servers leave a reasoning model's drafts in the text.
  constexpr std::string_view kEndOfThought = "</think>";
  const std::size_t thought = reply.rfind(kEndOfThought);
  const Markdown markdown =
      parse_markdown(reply.substr(thought == std::string::npos ? 0 : thought + kEndOfThought.size()));
  const std::vector<Block>& blocks = markdown.blocks;
  if (blocks.empty()) return std::nullopt;
  const auto last = std::find_if(blocks.rbegin(), blocks.rend(), defines_run);
  const auto size = [](const Block& one) { return one.code.size(); };
  const Block& block = last != blocks.rend() ? *last : *std::ranges::max_element(blocks, {}, size);
  if (is_solution_json(block)) return Proposal{parse_solution(block.code, "your reply"), markdown.opening};
  // Models tag CUDA as cpp, so the device decides.
  const char* native = device == Device::kCuda ? "kernel.cu" : "kernel.cpp";
  const bool python = block.tag.starts_with("py") || contains(block.code, "def run(");
  return Proposal{solution_from_source({python ? "kernel.py" : native, block.code}, definition), markdown.opening};
}

}  // namespace wd::forge
