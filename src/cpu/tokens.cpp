#include "cpu/pool.h"
#include "cpu/step.h"

namespace wd::cpu {

void run(const wd_context& context, const EmbedCall& call) {
  parallel_for(context.threads, call.tokens.count, [&](int64_t token) {
    const int64_t id = call.tokens.ids.load_id(token, 0);
    for (int column = 0; column < call.width; ++column) call.y.store(token, column, call.value(id, column));
  });
}

void run(const wd_context& context, const ArgmaxCall& call) {
  parallel_for(context.threads, call.tokens.count, [&](int64_t token) {
    int best = 0;
    uint32_t best_key = 0;
    for (int column = 0; column < call.tokens.vocabulary; ++column) {
      const uint32_t key = argmax_key(call.logits.load(token, column));
      if (key <= best_key) continue;
      best = column;
      best_key = key;
    }
    call.tokens.ids.store_id(token, 0, best);
  });
}

}  // namespace wd::cpu
