#include "cpu/backend.h"
namespace wd::cpu {
void run_block(const wd_context&, const Block&, const Batch&) {}
}  // namespace wd::cpu
