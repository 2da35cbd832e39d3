#include <weightpulse/profile.h>

#include "base/text.h"
#include "profile/series.h"
#include "profile/tally.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {

namespace {

void check_for_stream(const ProfileOptions& options) {
  check_profile_options(options);
  if (options.quantize)
    throw InvalidArgument("a stream is profiled as it was published, so it takes no recipe");
  if (options.cast.dtype != DType::kF32)
    throw InvalidArgument("a stream is profiled as it was published, so it takes no dtype");
}

Profile profile_along(RouteFinder& routes, const std::vector<Version>& versions,
                      const ProfileOptions& options) {
  Series series;
  std::vector<std::optional<Chain>> chains;  // Empty where a version equals the one before.
  std::optional<Digest> held;
  for (const Version& version : versions) {
    series.labels.push_back(concat("step ", version.step));
    const std::vector<Patch> patches = routes.fetch(std::exchange(held, version.digest), version);
    if (chains.emplace_back(); patches.empty()) continue;
    const Index& index = chains.back().emplace(patches).last();
    if (series.schema.empty()) {
      series.schema = index.schema;
      series.ties = index.ties;
    }
    check_same_schema(series.schema, "the first version", index.schema, chains.back()->label());
    for (const Patch& patch : patches)
      series.ties = common_ties(series.ties, patch.container().index().with_schema().ties);
  }
  series.reader = [&]() -> Series::Reader {
    auto replayers = std::make_shared<std::array<CellReplayer, 2>>(
        std::array{CellReplayer(*chains.front()), CellReplayer(*chains.front())});
    return
        [&, replayers, turn = size_t{0}](size_t step, const Cell& cell, ByteView before) mutable {
          if (!chains[step]) return before;
          CellReplayer& replayer = (*replayers)[turn];
          replayer.follow(*chains[step]);
          const ByteView after = replayer.bytes_of(replayer.run(cell, before));
          // An untouched cell stays where it was, in the other replayer.
          if (after.data() != before.data()) turn ^= 1;
          return after;
        };
  };
  series.check = [&](size_t step, const Digest& digest) { check_rebuilt(digest, versions[step]); };
  return profile_series(series, options);
}

}  // namespace

Profile profile(const std::shared_ptr<Store>& store, const ProfileOptions& options,
                const StreamOptions& stream) {
  check_for_stream(options);
  const StreamContext context(store, stream);
  const Record head = read_head(context);
  RouteFinder routes(context, head);
  std::vector<Version> versions;
  for (const auto& [sequence, record] : routes.read_all().records) {
    if (record && record->tensors.content != head.tensors.content) {
      versions.clear();
    } else if (record) {
      versions.push_back(record->version);
    }
  }
  routes.throw_any_fault();
  if (versions.size() < 2)
    throw InvalidArgument(concat("a profile needs two versions, but ", store->name(), " has one"));
  return profile_along(routes, versions, options);
}

Profile profile_versions(const std::shared_ptr<Store>& store,
                         const std::vector<VersionSelector>& versions,
                         const ProfileOptions& options, const StreamOptions& stream) {
  check_for_stream(options);
  if (versions.size() < 2) throw InvalidArgument("a profile needs two versions");
  const StreamContext context(store, stream);
  RouteFinder routes(context, read_head(context));
  std::vector<Version> found(versions.size());
  std::ranges::transform(versions, found.begin(),
                         [&](const VersionSelector& name) { return routes.find(name).version; });
  return profile_along(routes, found, options);
}

}  // namespace weightpulse
