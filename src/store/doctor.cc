#include <weightpulse/error.h>

#include <algorithm>
#include <atomic>

#include "base/crypto.h"
#include "base/parallel.h"
#include "base/text.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

constexpr std::string_view kFolder = "probes";

/// A fresh key, which is removed afterwards if the store allows.
class StoreCheck {
 public:
  explicit StoreCheck(Store& store) : store_(store) {}
  StoreCheck(const StoreCheck&) = delete;
  StoreCheck& operator=(const StoreCheck&) = delete;
  ~StoreCheck() {
    try {
      if (written) store_.remove(key);
    } catch (...) {  // NOLINT(bugprone-empty-catch): a few stray bytes harm nobody.
    }
  }

  const std::string key = concat(kFolder, "/", to_hex(random_bytes(8)));
  bool written = false;

 private:
  Store& store_;
};

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw StoreError(otherwise);
}

void race_creates(Store& store) {
  constexpr unsigned kRacers = 4;
  for (int round = 0; round < 3; ++round) {
    StoreCheck probe(store);
    probe.written = true;
    std::atomic<unsigned> winners = 0;
    parallel_for(kRacers, kRacers, [&](size_t racer, unsigned /*worker*/) {
      const std::string body = concat("racer ", racer);
      winners += store.create(probe.key, BlobView(as_bytes(body))) ? 1 : 0;
    });
    require(winners == 1, concat(winners.load(), " of ", kRacers,
                                 " racing writes won, so two publishers could both commit"));
  }
}

}  // namespace

bool refuses_second_create(Store& store) {
  StoreCheck probe(store);
  probe.written = store.create(probe.key, BlobView(as_bytes("first")));
  return probe.written && !store.create(probe.key, BlobView(as_bytes("second")));
}

std::vector<Check> doctor(Store& store, bool read_only) {
  std::vector<Check> checks;
  const auto check = [&](const std::string& name, const std::function<void()>& body) {
    checks.push_back({name, true, ""});
    try {
      body();
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& error) {
      checks.back() = {name, false, error.what()};
    }
    return checks.back().passed;
  };
  StoreCheck probe(store);
  const bool readable = check("read", [&] {
    // The head is read, since even a server that hides whether other keys exist shows the head.
    const bool has_head = store.get(kHeadKey, {.length = 1}).has_value();
    require(has_head || !read_only, "it answers, but holds no stream");
  });
  if (read_only || !readable) return checks;

  const Bytes body = random_bytes(1000);
  probe.written = check("write", [&] { store.put(probe.key, BlobView(body)); });
  if (!probe.written) return checks;
  check("read back", [&] {
    require(store.get(probe.key, {}) == body, "other bytes came back");
    require(store.get(probe.key, {.offset = 100, .length = 50}) == Bytes(&body[100], &body[150]),
            "a range came back wrong");
  });
  check("list", [&] {
    require(std::ranges::count(store.list(std::string(kFolder)), probe.key) == 1,
            "a new key is not listed");
  });
  check("create-only", [&] {
    require(refuses_second_create(store),
            "a create-only write replaced an object; publish with --single-writer");
    race_creates(store);
  });
  check("delete", [&] {
    store.remove(probe.key);
    require(!store.get(probe.key, {}), "a deleted key can still be read");
  });
  return checks;
}

}  // namespace weightpulse
