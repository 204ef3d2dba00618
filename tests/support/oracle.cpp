#include "support/oracle.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "ops/moe/reference.h"
#include "ops/moe/validate.h"
#include "support/memory.h"
#include "support/text.h"

namespace wd::test {
namespace {

constexpr double kValueTolerance = 0.025;  // of the token's root mean square
constexpr double kNearTie = 2e-5;

size_t mix(size_t hash, const void* data, size_t bytes) {
  return hash * 0x100000001b3U ^ std::hash<std::string_view>{}({static_cast<const char*>(data), bytes});
}

// The same for equal problems at different addresses.
size_t problem_key(const Layer& layer, const Tokens& tokens) {
  Buffers inputs = layer.buffers;
  inputs.share(tokens.buffers);
  std::vector<uint8_t*> bases;
  for (size_t i = 1; i <= inputs.all.size(); ++i) {
    bases.push_back(reinterpret_cast<uint8_t*>(i << 32));
  }
  const LayerView view(layer, relocator(inputs, bases));
  size_t key = hash_of(layer.buffers);
  for (const wd_experts* experts : {&view.experts, &view.shared}) key = mix(key, experts, offsetof(wd_experts, gate));
  key = mix(key, view.projections.data(), sizeof view.projections);
  key = mix(key, view.shared_projections.data(), sizeof view.shared_projections);
  for (int token = 0; token < tokens.spec.count; ++token) {
    for (const auto& row : {row_of(tokens.x, token, tokens.hidden), row_of(tokens.weights, token, tokens.spec.top_k)}) {
      key = mix(key, row.data(), row.size() * sizeof(double));
    }
    key = mix(key, tokens.ids_of(token).data(), tokens.spec.top_k * sizeof(int64_t));
  }
  return key;
}

struct Problem {
  Block block;
  Batch batch;

  Problem(const Layer& layer, const Tokens& tokens)
      : block(checked_block(&static_cast<const LayerView&>(LayerView(layer, in_place)).block)),
        batch{tokens.spec.count, tokens.spec.top_k, tokens.x, tokens.logits, tokens.ids, tokens.weights, tokens.y} {}
};

Table compute_outputs(const Problem& problem) {
  Table table(problem.batch.tokens);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t token = next++; token < problem.batch.tokens; token = next++) {
      table[token] = reference_output(problem.block, problem.batch, token);
    }
  };
  const int64_t weights =
      problem.block.experts ? int64_t{problem.block.hidden()} * problem.block.experts->intermediate : 0;
  const int64_t worth = weights * problem.batch.tokens * problem.batch.top_k >> 16;
  const auto threads = std::min<int64_t>({worth, problem.batch.tokens, std::thread::hardware_concurrency()});
  std::vector<std::thread> helpers;
  for (int64_t thread = 1; thread < threads; ++thread) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
  return table;
}

// How many tokens have a fault, which, and the first one's in full.
template <class Fault>
std::string summarize(size_t count, const Fault& fault_of) {
  constexpr int kListed = 10;
  std::string first;
  std::string list;
  int wrong = 0;
  for (int token = 0; token < static_cast<int>(count); ++token) {
    const std::string fault = fault_of(token);
    if (fault.empty()) continue;
    if (wrong == 0) first = text("token ", token, ": ", fault);
    if (++wrong <= kListed) list += text(wrong == 1 ? "" : ",", token);
  }
  return wrong == 0 ? "" : text(wrong, " of ", count, " tokens are wrong (", list, "); ", first);
}

template <class IsWrong>
std::string wrong_columns(const std::vector<double>& got, const std::vector<double>& want, const IsWrong& is_wrong) {
  constexpr int kShown = 3;
  std::string shown;
  int wrong = 0;
  size_t last = 0;
  for (size_t column = 0; column < want.size(); ++column) {
    if (!is_wrong(got.at(column), want[column])) continue;
    last = column;
    if (++wrong <= kShown) shown += text(" [", column, "] got ", got[column], " want ", want[column]);
  }
  return wrong == 0 ? "" : text(wrong, " columns up to ", last, ":", shown);
}

std::string token_close(const std::vector<double>& got, const std::vector<double>& want) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (!std::isfinite(want[i])) continue;
    error += (got.at(i) - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  const bool close = error <= kTokenTolerance * kTokenTolerance * norm;
  const double slack = (close ? kValueTolerance : kTokenTolerance) * std::sqrt(norm / static_cast<double>(want.size()));
  const std::string columns = wrong_columns(got, want, [&](double value, double wanted) {
    if (!std::isfinite(wanted)) return std::isfinite(value);
    return !(std::abs(value - wanted) <= slack + (close ? kTokenTolerance * std::abs(wanted) : 0));
  });
  return close && columns.empty() ? "" : text("relative error ", std::sqrt(error / norm), ", ", columns);
}

std::string token_exact(const std::vector<double>& got, const std::vector<double>& want) {
  return wrong_columns(
      got, want, [](double value, double wanted) { return std::isnan(wanted) ? !std::isnan(value) : value != wanted; });
}

template <class Id>
std::string listed(const std::vector<Id>& ids) {
  std::string out;
  for (const Id id : ids) out += text(out.empty() ? "" : ",", id);
  return out;
}

std::string token_routing(const Tokens& tokens, int token, const ReferenceRouting& want, bool ordered) {
  const std::vector<int64_t> ids = tokens.ids_of(token);
  if (ordered ? !std::ranges::equal(ids, want.ids) : !std::ranges::is_permutation(ids, want.ids)) {
    return text("ids ", listed(ids), " want ", listed(want.ids), " (margin ", want.margin, ")");
  }
  std::vector<double> weights;
  weights.reserve(ids.size());
  for (const int64_t id : ids) weights.push_back(want.weights[std::ranges::find(want.ids, id) - want.ids.begin()]);
  const double tolerance = tokens.weights.dtype == WD_F32 ? 1e-4 : 4e-3;
  const double smallest = tokens.weights.dtype == WD_F16 ? 0x1p-24 : 1e-30;
  const std::string fault =
      wrong_columns(row_of(tokens.weights, token, tokens.spec.top_k), weights, [&](double value, double wanted) {
        return !(std::abs(value - wanted) <= tolerance * std::abs(wanted) + smallest);
      });
  return fault.empty() ? "" : "routing weights, " + fault;
}

}  // namespace

size_t hash_of(const Buffers& buffers) {
  size_t hash = 0;
  for (const auto& buffer : buffers.all) hash = mix(hash, buffer->data(), buffer->size());
  return hash;
}

Table outputs_of(const Tokens& tokens) {
  Table table(tokens.spec.count);
  for (int token = 0; token < tokens.spec.count; ++token) table[token] = row_of(tokens.y, token, tokens.hidden);
  return table;
}

void accumulate(Table& sum, const Table& part) {
  for (size_t token = 0; token < sum.size(); ++token) {
    std::ranges::transform(sum[token], part.at(token), sum[token].begin(), std::plus{});
  }
}

const Table& oracle_outputs(const Layer& layer, const Tokens& tokens) {
  static std::unordered_map<size_t, Table> known;
  Table& table = known[problem_key(layer, tokens)];
  if (table.empty()) table = compute_outputs(Problem(layer, tokens));
  return table;
}

std::string compare_close(const Table& got, const Table& want) {
  return summarize(want.size(), [&](int token) { return token_close(got.at(token), want[token]); });
}

std::string compare_exact(const Table& got, const Table& want) {
  return summarize(want.size(), [&](int token) { return token_exact(got.at(token), want[token]); });
}

std::string compare_bits(const Tokens& got, const Tokens& want, const std::vector<int>& indices) {
  return summarize(got.spec.count, [&](int token) -> std::string {
    const int source = indices.empty() ? token : indices[token];
    const auto differs = [&](Rows Tokens::* tensor, size_t columns) {
      const Rows& left = got.*tensor;
      const Rows& right = want.*tensor;
      return left.data != nullptr && right.data != nullptr &&
             std::memcmp(left.at(token, 0), right.at(source, 0), columns * dtype_bytes(left.dtype)) != 0;
    };
    const int top_k = got.spec.top_k;
    if (differs(&Tokens::ids, top_k))
      return text("ids ", listed(got.ids_of(token)), " were ", listed(want.ids_of(source)));
    if (differs(&Tokens::weights, top_k)) {
      return "weights' bits changed, " +
             token_exact(row_of(got.weights, token, top_k), row_of(want.weights, source, top_k));
    }
    if (!differs(&Tokens::y, got.hidden)) return "";
    return "bits changed, " + token_exact(row_of(got.y, token, got.hidden), row_of(want.y, source, got.hidden));
  });
}

std::string compare_routing(const Layer& layer, const Tokens& tokens, bool exact_logits) {
  const Problem problem(layer, tokens);
  if (!problem.block.router) return "there is no router";
  const Router& router = *problem.block.router;
  int left_out = 0;
  const std::string faults = summarize(tokens.spec.count, [&](int token) {
    const ReferenceRouting want = reference_route(router, problem.batch, token);
    const bool near_tie = !exact_logits && want.margin < kNearTie;
    left_out += near_tie ? 1 : 0;
    return near_tie ? "" : token_routing(tokens, token, want, exact_logits);
  });
  if (4 * left_out > tokens.spec.count) return text(left_out, " tokens are near-ties, so the case tests too little");
  return faults.empty() ? check_ids_valid(tokens, router.experts) : faults;
}

std::string check_ids_valid(const Tokens& tokens, int experts) {
  return summarize(tokens.spec.count, [&](int token) {
    std::vector<int64_t> ids = tokens.ids_of(token);
    std::ranges::sort(ids);
    const bool valid = ids.front() >= 0 && ids.back() < experts && std::ranges::adjacent_find(ids) == ids.end();
    return valid ? "" : text("ids ", listed(tokens.ids_of(token)), " repeat or are out of range");
  });
}

}  // namespace wd::test
