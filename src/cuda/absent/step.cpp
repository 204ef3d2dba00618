#include "cuda/runtime/step.h"

#include "cuda/absent/refuse.h"

namespace wd::cuda {

void run(const wd_context& /*context*/, const Input& /*input*/) { refuse(); }
void run(const wd_context& /*context*/, const LinearCall& /*call*/) { refuse(); }
void run(const wd_context& /*context*/, const AttentionCall& /*call*/) { refuse(); }
void run(const wd_context& /*context*/, const EmbedCall& /*call*/) { refuse(); }
void run(const wd_context& /*context*/, const ArgmaxCall& /*call*/) { refuse(); }

}  // namespace wd::cuda
