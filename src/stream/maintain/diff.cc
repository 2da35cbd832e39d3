#include <weightpulse/history.h>

#include "checkpoint/save.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {

Patch diff_versions(const std::shared_ptr<Store>& store, const VersionSelector& before,
                    const VersionSelector& after, const fs::path& out, Codec codec,
                    const StreamOptions& options) {
  const fs::path path = local_path(out);
  const StreamContext context(store, options);
  RouteFinder routes(context, read_head(context));
  const Version first = routes.find(before).version;
  const Version second = routes.find(after).version;
  const SpooledVersion old(routes, first, nullptr, options.execution);
  const SpooledVersion fresh(routes, second, &old, options.execution);
  write_patch_file(&old, fresh, codec, path, options.execution);
  return Patch::open(path);
}

}  // namespace weightpulse
