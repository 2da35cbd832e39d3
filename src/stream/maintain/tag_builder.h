#pragma once

#include "stream/read/rebuilt.h"

namespace weightpulse {

/// Stores what keeps one version for a tag, and shares what the other tags keep already.
class TagBuilder {
 public:
  /// `routes` must lead to `wanted`, whose `tag` is the tag's name. Both must outlive the builder.
  TagBuilder(const StreamContext& context, RouteFinder& routes, const Record& wanted)
      : context_(context), routes_(routes), wanted_(wanted) {}

  /// Stores objects under `number`, and returns the tag, which has no `move` yet.
  Record build(const TagTable& table, uint64_t number);
  /// Reads each object that it has not read before, since only that shows damage.
  bool are_sound(const std::vector<ObjectRef>& objects);

 private:
  using Links = std::vector<StoredLink>;

  Links choose_route(const TagTable& table, const Record* old);
  /// The part of another tag's route that ends at the wanted weights. Empty if there is none.
  Links find_shared(const TagTable& table);
  /// `route`, and then a patch to the wanted version. Empty if that makes the route too costly.
  Links extend(const Record& tag, Links route);
  /// Stores the patch from the end of `route`, which is part of the route of `tag`. Empty if the
  /// route is damaged, or if the patch would take `most` bytes or more.
  std::optional<StoredLink> patch_from(const Record& tag, const Links& route, uint64_t most);
  Attachment keep(const Attachment& attachment, const TagTable& table);

  const StreamContext& context_;
  RouteFinder& routes_;
  const Record& wanted_;
  uint64_t number_ = 0;
  std::map<std::string, bool> is_sound_;  ///< By key.
  /// What `patch_from` gave in this build, by the digest of the base.
  std::map<std::string, std::optional<StoredLink>> patches_;
};

}  // namespace weightpulse
