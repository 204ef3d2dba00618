// The tests take their launch parameters from the library's list, so they hold whatever those are called.
#pragma once

#include <algorithm>
#include <string>

#include "tune/space.h"

namespace wd::tune {

inline Knob wide_knob(int index) {
  std::vector<Knob> knobs = knobs_named({});
  std::erase_if(knobs, [](const Knob& knob) { return knob.highest - knob.lowest < 4; });
  return knobs.at(index);
}

inline Knob knob_that_changes_bits() { return *std::ranges::find(tuning_knobs(), true, &Knob::changes_bits); }

inline Tuning with(const Knob& knob, int value, Tuning tuning = {}) {
  tuning.*knob.field = value;
  return tuning;
}

}  // namespace wd::tune
