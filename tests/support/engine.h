#pragma once

#include "support/model.h"

namespace weightpulse::test {

/// Does what an engine's loader would.
inline void write(const TensorChanges& changes, Model& model) {
  Bytes& bytes = model[changes.info.name];
  if (changes.is_whole) {
    bytes = changes.values;
    return;
  }
  EXPECT_EQ(std::ranges::adjacent_find(changes.positions, std::greater_equal()),
            changes.positions.end());
  for (size_t i = 0; i < changes.positions.size(); ++i) {
    const size_t unit = changes.values.size() / changes.positions.size();
    std::copy_n(&changes.values[i * unit], unit, &bytes.at(changes.positions[i] * unit));
  }
}

}  // namespace weightpulse::test
