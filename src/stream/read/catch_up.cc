#include "stream/read/catch_up.h"

#include "base/text.h"
#include "tensor/schema.h"

namespace weightpulse {

void RepairGuard::note_repair(const StreamContext& context, const Version& expected,
                              const std::string& cause) {
  constexpr int kMaxRepairs = 8;
  const std::string what =
      concat("the weights are no longer version ", expected.sequence, " (step ", expected.step,
             "): ", cause.substr(0, cause.rfind(';')));
  if (++repairs_ > kMaxRepairs) {
    repairs_ = 0;
    throw BaseMismatch(concat(what, "; after ", kMaxRepairs,
                              " repairs in a row, something else must be writing to them"));
  }
  context.warn(what + "; repairing them");
}

void throw_stale(const Version& version) {
  throw Conflict(concat("the update to version ", version.sequence,
                        " is stale, since another commit came after it was fetched; fetch again"));
}

Synced catch_up(const StreamContext& context, RouteFinder& routes, const Version& wanted,
                const Holder& holder, RepairGuard& guard) {
  const auto go_from = [&](const std::optional<Digest>& held, bool repaired) -> Synced {
    const std::vector<Patch> patches = routes.fetch(held, wanted);
    if (!patches.empty()) holder.prepare(patches);
    const bool from_anchor = !patches.empty() && !patches.front().base();
    return {wanted, routes.downloaded(), patches.size() - (from_anchor ? 1 : 0), from_anchor,
            repaired};
  };
  if (!holder.believed) return go_from(holder.measure(), false);

  const Version& believed = *holder.believed;
  std::string cause;
  if (believed.digest != wanted.digest) {
    try {
      const Synced synced = go_from(believed.digest, false);
      guard.note_clean();
      return synced;
    } catch (const BaseMismatch& error) {
      cause = error.what();
    }
  }
  const std::optional<Digest> held = holder.measure();
  if (held == believed.digest) return go_from(held, false);
  if (cause.empty())
    cause = held ? concat("their digest is ", short_hex(*held)) : "they are missing or unreadable";
  guard.note_repair(context, believed, cause);
  return go_from(held, true);
}

}  // namespace weightpulse
