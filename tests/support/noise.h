#pragma once

#include <weightpulse/bytes.h>

#include <random>

#include "base/buffer.h"

namespace weightpulse::test {

using Random = std::mt19937_64;

inline Bytes noise(size_t size, Random& random) {
  Bytes bytes(size + 8);
  for (size_t i = 0; i < size; i += 8) store(&bytes[i], random());
  return {bytes.begin(), bytes.end() - 8};
}

}  // namespace weightpulse::test
