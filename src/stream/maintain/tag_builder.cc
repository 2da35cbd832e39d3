#include "stream/maintain/tag_builder.h"

#include "base/text.h"
#include "stream/format/draft.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

constexpr size_t kMaxRouteLinks = 32;
/// A follower that has missed more moves than this takes the stream's patches, or an anchor.
constexpr size_t kMaxShortcuts = 8;

std::vector<ObjectRef> objects_of(const std::vector<StoredLink>& links) {
  std::vector<ObjectRef> all;
  for (const StoredLink& link : links) std::ranges::copy(link.objects(), std::back_inserter(all));
  return all;
}

/// A release that knows only format 1 deletes the objects of such a tag, whoever else needs them.
bool may_share(const Record& tag) { return tag.move != 0; }

}  // namespace

bool TagBuilder::are_sound(const std::vector<ObjectRef>& objects) {
  return std::ranges::all_of(objects, [&](const ObjectRef& object) {
    if (is_sound_.contains(object.key)) return is_sound_[object.key];
    try {
      download(context_, object);
    } catch (const Error& error) {
      if (!is_bad_data(error)) throw;
      context_.warn_once(error, concat("storing tag ", quote(wanted_.tag), " without it"));
      return is_sound_[object.key] = false;
    }
    return is_sound_[object.key] = true;
  });
}

std::optional<StoredLink> TagBuilder::patch_from(const Record& tag, const Links& route,
                                                 uint64_t most) {
  const Version base = {route.back().to, route.back().target};
  if (tag.tensors.content != wanted_.tensors.content) return std::nullopt;
  const auto [known, is_new] = patches_.try_emplace(base.digest.hex());
  if (!is_new) return known->second;
  Record part = tag;
  part.route = route;
  part.shortcuts.clear();
  RouteFinder own(context_, part);
  std::optional<Rebuilt> before;
  try {
    before.emplace(own, base);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return std::nullopt;
  }
  const Rebuilt after(routes_, wanted_.version, &before->source(), base.digest);
  const Draft patch(context_, wanted_.codec, &before->source(), after.source(),
                    wanted_.version.step);
  check_rebuilt(patch.base, base);
  check_rebuilt(patch.summary.digest, wanted_.version);
  for (const ObjectRef& object : objects_of(route)) is_sound_.try_emplace(object.key, true);
  if (patch.summary.bytes >= most) return std::nullopt;
  return known->second =
             patch.send(context_.store(), base.sequence, wanted_.version.sequence, number_);
}

TagBuilder::Links TagBuilder::find_shared(const TagTable& table) {
  for (const auto& [name, tag] : table.tags) {
    const auto last = std::ranges::find(tag.route, wanted_.version.digest, &StoredLink::target);
    if (!may_share(tag) || last == tag.route.end()) continue;
    if (Links route(tag.route.begin(), last + 1); are_sound(objects_of(route))) return route;
  }
  return {};
}

/// A route may cost a new worker up to two anchors.
TagBuilder::Links TagBuilder::extend(const Record& tag, Links route) {
  const uint64_t anchor = route.front().bytes();
  uint64_t spent = 0;
  for (const StoredLink& link : std::span(route).subspan(1)) spent += link.bytes();
  if (route.size() >= kMaxRouteLinks) return {};
  const std::optional<StoredLink> patch = patch_from(tag, route, anchor);
  if (!patch || spent + patch->bytes() >= anchor || !are_sound(objects_of(route))) return {};
  route.push_back(*patch);
  return route;
}

TagBuilder::Links TagBuilder::choose_route(const TagTable& table, const Record* old) {
  if (Links shared = find_shared(table); !shared.empty()) return shared;
  // The patch of a move is stored anyway, so the tag's own route is the cheapest to extend.
  const auto distance = [&](const Record& tag) {
    const auto [low, high] = std::minmax(tag.version.sequence, wanted_.version.sequence);
    return &tag == old ? 0 : high - low;
  };
  const Record* nearest = nullptr;
  for (const auto& [name, tag] : table.tags) {
    if (may_share(tag) && tag.tensors.content == wanted_.tensors.content &&
        tag.version.digest != wanted_.version.digest &&
        (nearest == nullptr || distance(tag) < distance(*nearest)))
      nearest = &tag;
  }
  if (nearest != nullptr) {
    for (const Links& route : {nearest->route, Links{nearest->route.front()}}) {
      if (Links longer = extend(*nearest, route); !longer.empty()) return longer;
    }
  }
  const Draft anchor(context_, wanted_.codec, nullptr, Rebuilt(routes_, wanted_.version).source(),
                     wanted_.version.step);
  check_rebuilt(anchor.summary.digest, wanted_.version);
  return {anchor.send(context_.store(), 0, wanted_.version.sequence, number_)};
}

Attachment TagBuilder::keep(const Attachment& attachment, const TagTable& table) {
  for (const auto& [name, tag] : table.tags) {
    for (const auto& other : {std::optional(tag.tensors), tag.files, tag.headers, tag.untrained}) {
      if (may_share(tag) && other && other->content == attachment.content &&
          are_sound({other->object}))
        return *other;
    }
  }
  const std::shared_ptr<const Blob> plain = download(context_, attachment.object);
  Upload upload(context_);
  for (uint64_t at = 0; at < plain->size(); at += key_names::kChunkBytes)
    upload.append(read_range(*plain, {at, key_names::kChunkBytes}));
  upload.finish();
  return {upload.send(context_.store(), number_), attachment.content};
}

Record TagBuilder::build(const TagTable& table, uint64_t number) {
  number_ = number;
  patches_.clear();
  const auto found = table.tags.find(wanted_.tag);
  const Record* old = found != table.tags.end() ? &found->second : nullptr;
  Record tag = wanted_;
  tag.link = {};
  tag.shortcuts.clear();
  if (old != nullptr) {
    std::ranges::copy_if(old->shortcuts, std::back_inserter(tag.shortcuts),
                         [&](const StoredLink& link) {
                           return old->version != wanted_.version || are_sound(link.objects());
                         });
    if (old->version.digest != wanted_.version.digest) {
      if (const auto move = patch_from(*old, old->route, old->route.front().bytes()))
        tag.shortcuts.push_back(*move);
    }
    if (tag.shortcuts.size() > kMaxShortcuts) tag.shortcuts.erase(tag.shortcuts.begin());
  }
  tag.route = choose_route(table, old);
  tag.tensors = keep(tag.tensors, table);
  for (std::optional<Attachment>* attachment : {&tag.files, &tag.headers, &tag.untrained}) {
    if (*attachment) *attachment = keep(**attachment, table);
  }
  return tag;
}

}  // namespace weightpulse
