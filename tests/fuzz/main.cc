// The libFuzzer program. FUZZ_TARGET names a target, whose seeds go into the folder FUZZ_CORPUS.
// With no name, it lists them.
#include <iostream>

#include "base/file.h"
#include "base/text.h"
#include "fuzz/targets.h"

namespace {

void (*run)(weightpulse::ByteView) = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  using namespace weightpulse;
  const std::optional<std::string> name = environment("FUZZ_TARGET");
  for (const test::FuzzTarget& target : test::fuzz_targets()) {
    if (!name) std::cout << target.name << '\n';
    if (target.name == name) run = target.run;
  }
  if (run == nullptr) std::exit(name ? 2 : 0);  // NOLINT(concurrency-mt-unsafe)
  const fs::path corpus = environment("FUZZ_CORPUS").value_or("corpus");
  create_folders(corpus);
  int number = 0;
  for (const auto& [target, seed] : test::fuzz_seeds()) {
    if (target == name) replace_file(corpus / concat("seed-", number++), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  weightpulse::test::error_of([&] { run({data, size}); });
  return 0;
}
// NOLINTEND(readability-identifier-naming)
