// Verdicts on a batch's outputs. Each is empty for a pass, and otherwise one line that says what differs and where.
#pragma once

#include <string>
#include <vector>

#include "support/layer.h"

namespace wd::test {

using Table = std::vector<std::vector<double>>;  // [T,H]

// Rounding the activations and the output to BF16 costs up to 2^-8 each, and about 2.4e-3 together on average.
constexpr double kTokenTolerance = 8e-3;

Table outputs_of(const Tokens& tokens);
void accumulate(Table& sum, const Table& part);

// The float64 result for the ids and weights in the batch. Remembered, since every variant asks for the same.
const Table& oracle_outputs(const Layer& layer, const Tokens& tokens);

// Each token by relative L2 error, and each value against the token's typical size. A token of zeros must be exact,
// and a value is finite only where the wanted one is.
std::string compare_close(const Table& got, const Table& want);

// Equal values, where NaN equals NaN.
std::string compare_exact(const Table& got, const Table& want);

// Token i of `got` has the bits of token indices[i] of `want` in every output. No indices mean the same order.
std::string compare_bits(const Tokens& got, const Tokens& want, const std::vector<int>& indices = {});

// The ids and weights that the router wrote. Tokens that hang on a near-tie are left out, unless `exact_logits` says
// that both sides saw the same logits; then ties and the order count too.
std::string compare_routing(const Layer& layer, const Tokens& tokens, bool exact_logits);

// Ids are distinct and in range, whatever the logits were.
std::string check_ids_valid(const Tokens& tokens, int experts);

size_t hash_of(const Buffers& buffers);

}  // namespace wd::test
