#include "stream/read/route_finder.h"

#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"
#include "patch/container.h"
#include "stream/format/key_names.h"
#include "stream/format/splice.h"
#include "stream/log/tags.h"
#include "stream/read/start.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxBatch = 32;
// After this many unreadable records in a row, assume that the earlier ones were pruned. Without a
// catalog, nothing else shows where a pruned stream starts.
constexpr uint64_t kMaxGap = 1024;
// A smaller patch is downloaded at once, since opening a patch reads its first and last chunks.
constexpr uint64_t kLargeBytes = 2 * key_names::kChunkBytes;
// Every chunk but an object's last holds at least this many plain bytes.
constexpr uint64_t kTouchBytes = key_names::kChunkBytes - kTagBytes;

std::string label_of(const StoredLink& link) {
  return link.is_anchor() ? concat("anchor ", link.to) : concat("patch ", link.from, "->", link.to);
}

/// Opens the patch of `link` from the downloads of the link's objects.
Patch open_link(const StoredLink& link, std::span<const Downloaded> results) {
  std::vector<std::shared_ptr<const Blob>> blobs;
  for (const Downloaded& result : results) {
    if (result.fault) std::rethrow_exception(result.fault);
    blobs.push_back(result.blob);
  }
  Patch patch = open_patch(link.parts.empty() ? blobs.front() : open_splice(std::move(blobs)),
                           label_of(link));
  if (patch.target() != link.target || patch.base() != link.base) {
    throw CorruptData(concat(label_of(link), " does not have the digests that its record names"));
  }
  return patch;
}

/// Reads the needed segments of a patch that downloads as it is read.
void read_needed(const Container& patch, const RouteFinder::Needs& needs, unsigned threads) {
  const Index& index = patch.index();
  std::vector<const Segment*> needed;
  for (size_t t = 0; t < index.schema.size(); ++t) {
    for (const Segment& segment : index.segments_of(t)) {
      if (needs(index.schema[t].name, segment.range)) needed.push_back(&segment);
    }
  }
  // Neighbouring segments share a chunk, so each connection takes a contiguous run of segments.
  parallel_for(threads, threads, [&](size_t stretch, unsigned /*worker*/) {
    Buffer<uint8_t> scratch;
    for (size_t i = stretch * needed.size() / threads; i < (stretch + 1) * needed.size() / threads;
         ++i)
      patch.read(*needed[i], scratch);
  });
}

}  // namespace

RouteFinder::RouteFinder(const StreamContext& context, const Record& head,
                         std::optional<Catalog> catalog)
    : context_(context),
      newest_(head.version.sequence),
      dense_bytes_(head.dense_bytes),
      history_{{head.stream}},
      chained_(newest_),
      has_catalog_(catalog),
      // With a remote store, a round trip costs more than reading a few records needlessly.
      batch_(context.store().is_local() ? 1 : 4) {
  if (catalog) history_.catalog = std::move(*catalog);
  if (head.tag.empty()) {
    history_.records[newest_] = head;
    history_.has_start = !context.options().start_from.empty();
    return;
  }
  history_.catalog.withdrawals = {{UINT64_MAX, 0}};
  has_catalog_ = true;
  add_tag(head);
}

void RouteFinder::add_tag(const Record& tag) {
  if (!tag.tag.empty()) std::ranges::move(tag.links(), std::back_inserter(history_.tagged));
}

void RouteFinder::load_catalog() {
  if (!has_catalog_) history_.catalog = read_catalog(context_, history_.catalog.stream);
  has_catalog_ = true;
}

void RouteFinder::expect_start(uint64_t sequence) {
  if (!context_.store().is_local() && sequence + 1 < newest_ && newest_ - sequence <= kMaxBatch)
    batch_ = newest_ - sequence - 1;
}

void RouteFinder::throw_any_fault() const {
  if (fault_) std::rethrow_exception(fault_);
}

void RouteFinder::read_records(uint64_t last, uint64_t count) {
  std::vector<uint64_t> wanted;
  for (uint64_t sequence = last; sequence >= history_.catalog.oldest() && last - sequence < count;
       --sequence) {
    if (!history_.records.contains(sequence)) wanted.push_back(sequence);
  }
  std::vector<std::optional<Record>> records(wanted.size());
  std::vector<std::exception_ptr> faults(wanted.size());
  std::vector<uint64_t> missing(wanted.size());
  parallel_for(wanted.size(),
               context_.store().is_local() ? 1 : context_.store().connections_for(wanted.size()),
               [&](size_t i, unsigned /*worker*/) {
                 try {
                   records[i] = read_record(context_, history_.catalog.stream, wanted[i]);
                 } catch (const Error& error) {
                   if (!is_bad_data(error)) throw;
                   faults[i] = std::current_exception();
                   if (error.kind() == ErrorKind::kNotFound) missing[i] = wanted[i];
                 }
               });
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!fault_) {
      fault_ = faults[i];
      missing_record_ = missing[i];
    }
    history_.records[wanted[i]] = std::move(records[i]);
  }
  for (; history_.records.contains(chained_ - 1); --chained_) check_predecessor();
}

void RouteFinder::check_predecessor() {
  const std::optional<Record>& successor = history_.records[chained_];
  const uint64_t sequence = chained_ - 1;
  std::optional<Record>& record = history_.records[sequence];
  if (!record || (successor && successor->previous == record->hash)) return;
  try {
    // Read past any cache. If the successor is lost, only the store can say which record is right.
    record = read_record(context_, history_.catalog.stream, sequence, true);
    if (successor && successor->previous != record->hash) {
      throw TrustError(concat("version ", sequence, " of ", context_.store().name(),
                              " is not the one that its successor names"));
    }
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    if (successor) record.reset();
    if (!fault_) fault_ = std::current_exception();
    if (doubt_) return;
    doubted_ = sequence;
    doubt_ = std::current_exception();
  }
}

void RouteFinder::read_chain(uint64_t sequence) {
  while (chained_ > std::max(sequence, history_.catalog.oldest()))
    read_records(chained_ - 1, std::min(kMaxBatch, chained_ - sequence));
}

/// Treats missing records just before an anchor as withdrawn. On a full disk, prune deletes those
/// records first, and only then has room to write the withdrawal to the catalog.
void RouteFinder::note_pruned_start() {
  const uint64_t start = missing_record_ + 1;
  const auto is_earlier = [&](const auto& entry) { return entry.first < start && entry.second; };
  const auto is_its_anchor = [&](const StoredLink& link) {
    return link.is_anchor() && link.to == start;
  };
  if (missing_record_ == 0 || std::ranges::any_of(history_.records, is_earlier) ||
      std::ranges::none_of(history_.links(), is_its_anchor))
    return;
  history_.catalog.withdrawals.push_back({start, wall_time()});
  fault_ = nullptr;
  missing_record_ = 0;
}

const History& RouteFinder::read_all() {
  load_catalog();
  look_past(context_, history_.catalog);
  uint64_t gap = 0;
  for (uint64_t sequence = newest_; sequence >= history_.catalog.oldest() && gap < kMaxGap;
       --sequence) {
    if (!history_.records.contains(sequence)) read_records(sequence, kMaxBatch);
    gap = history_.records[sequence] ? 0 : gap + 1;
  }
  note_pruned_start();
  return history_;
}

const Record& RouteFinder::record(uint64_t sequence) {
  if (sequence > newest_)
    throw NotFound(concat(context_.store().name(), " does not offer version ", sequence, " yet"));
  load_catalog();
  if (sequence >= history_.catalog.oldest()) read_chain(sequence);
  if (doubt_ && sequence <= doubted_) std::rethrow_exception(doubt_);
  const auto found = history_.records.find(sequence);
  if (found != history_.records.end() && sequence >= chained_) {
    if (const std::optional<Record>& record = found->second) return *record;
  }
  throw_any_fault();
  throw NotFound(
      concat("version ", sequence, " of ", context_.store().name(), " is no longer retained"));
}

const Record& RouteFinder::find_step(int64_t step) {
  load_catalog();
  const uint64_t oldest = std::min(history_.catalog.oldest(), newest_);
  for (uint64_t sequence = newest_; sequence >= oldest; --sequence) {
    if (!history_.records.contains(sequence)) read_records(sequence, kMaxBatch);
    // An unreadable record might have the step, so the search throws instead of skipping it.
    if (const Record& candidate = record(sequence); candidate.version.step == step)
      return candidate;
  }
  throw NotFound(concat(context_.store().name(), " has no version at step ", step,
                        "; the retained ones run from step ", record(oldest).version.step,
                        " to step ", record(newest_).version.step));
}

void VersionSelector::check() const {
  if (sequence == 0U) throw InvalidArgument("sequence numbers start at 1");
  if (sequence && step) throw InvalidArgument("name a step or a sequence number, not both");
  if (tag && (sequence || step))
    throw InvalidArgument("a tag names a version by itself, with no step or sequence number");
}

Record RouteFinder::find(const VersionSelector& version) {
  version.check();
  if (version.step) return find_step(*version.step);
  if (!version.tag) return record(version.sequence.value_or(newest_));
  std::optional<Record> tag = read_tag(context_, history_.catalog.stream, *version.tag);
  if (!tag) throw_no_tag(context_, *version.tag);
  add_tag(*tag);
  return std::move(*tag);
}

Route RouteFinder::plan(const std::optional<Digest>& held, const Version& wanted) {
  // The usual case, one step behind, needs neither the catalog nor another record.
  if (!has_catalog_) {
    Route route = plan_sync(history_, held, wanted);
    if (route.status == Route::kFound && (route.links.empty() || !route.links.front().is_anchor()))
      return route;
  }
  load_catalog();
  while (true) {
    Route route = plan_sync(history_, held, wanted);
    if (route.status == Route::kFound) return route;
    if (route.status == Route::kImpossible) {
      if (history_.records.empty()) break;
      if (look_past(context_, history_.catalog)) continue;
      // The search may have jumped to a record of which a cache has a stale copy.
      const uint64_t lowest = std::max(history_.records.begin()->first, history_.catalog.oldest());
      if (lowest >= chained_) break;
      read_chain(lowest);
      continue;
    }
    read_records(route.needed, batch_);
    batch_ = std::min(2 * batch_, kMaxBatch);
  }
  throw_any_fault();
  throw_if_start_is_needed(wanted);
  throw NotFound(concat("no retained anchor leads to version ", wanted.sequence, " of ",
                        context_.store().name()));
}

void RouteFinder::throw_if_start_is_needed(const Version& wanted) const {
  const Record* first = history_.first_from_start();
  if (first == nullptr || plan_sync(history_, first->link.base, wanted).status != Route::kFound)
    return;
  const std::string digest = short_hex(first->link.base.value_or(Digest()));
  if (first->start_from.empty()) {
    const bool is_coming = std::ranges::none_of(history_.links(), &StoredLink::is_anchor);
    throw NeedsStart(
        concat("the first anchor of ", context_.store().name(),
               is_coming ? " is still uploading" : " never arrived",
               ", and these are not the trainer's first weights (digest ", digest, ")"),
        is_coming);
  }
  throw NeedsStart(concat(context_.store().name(), " starts from ", quote(first->start_from),
                          " (digest ", digest, "), and no anchor leads to version ",
                          wanted.sequence, "; ", start_fault_.empty() ? "" : start_fault_ + "; ",
                          "name a copy of those weights as start_from (--start-from)"),
                   false);
}

void RouteFinder::open_start(const StoredLink& first) {
  download_missing({.links = {first}}, {}, false);
  if (!patches_.contains(first.object.key)) return;
  try {
    start_ = Start(context_).patches(patches_.at(first.object.key).tensors(),
                                     first.base.value_or(Digest()));
  } catch (const Error& error) {
    const ErrorKind kind = error.kind();
    if (!is_bad_data(error) && kind != ErrorKind::kBaseMismatch &&
        kind != ErrorKind::kSchemaMismatch)
      throw;
    start_fault_ = error.what();
    history_.has_start = false;
  }
}

void RouteFinder::strike_out(const StoredLink& link, const Error& error) {
  if (!is_bad_data(error)) throw;
  if (history_.unusable.empty()) {
    context_.warn_once(error, "looking for another route");
    // A bad object on the route explains a failure better than an earlier bad record does.
    fault_ = std::current_exception();
    missing_record_ = 0;
  }
  avoid(link);
}

void RouteFinder::download_missing(const Route& route, const Needs& needs, bool leave_large) {
  const auto is_end = [&](const StoredLink& link) {
    return &link == &route.links.front() || &link == &route.links.back();
  };
  const auto is_lazy = [&](const StoredLink& link) {
    return needs || (leave_large && link.bytes() > kLargeBytes);
  };
  std::vector<const StoredLink*> links;
  std::vector<ObjectRef> at_once;
  for (const StoredLink& link : route.links) {
    const auto held = patches_.find(link.object.key);
    if (held != patches_.end() && !(is_end(link) && held->second.container().index().like))
      continue;
    links.push_back(&link);
    if (!is_lazy(link)) std::ranges::move(link.objects(), std::back_inserter(at_once));
  }
  DownloadArea temporary;
  DownloadArea& area = area_ != nullptr ? *area_ : temporary;
  area.make_room(route.links, 2 * dense_bytes_);
  const std::vector<Downloaded> results =
      at_once.empty() ? std::vector<Downloaded>() : download(context_, at_once, area);
  auto next = results.begin();
  std::optional<Patch> previous;
  for (const StoredLink* each : links) {
    const StoredLink& link = *each;
    std::vector<Downloaded> objects;
    if (is_lazy(link)) objects = download_lazily(context_, link.objects(), area, downloaded_);
    while (objects.size() <= link.parts.size()) objects.push_back(*next++);
    try {
      Patch patch = open_link(link, objects);
      if (needs) {
        read_needed(patch.container(), needs,
                    context_.store().is_local() ? threads_for(context_.execution(), link.bytes())
                                                : context_.store().connections());
      } else if (is_lazy(link)) {
        arriving_.push_back({link, std::move(objects)});
      } else {
        *downloaded_ += link.bytes();
      }
      previous = previous && !is_end(link) ? share_schema(patch, *previous) : patch;
      patches_.insert_or_assign(link.object.key, *previous);
    } catch (const Error& error) {
      strike_out(link, error);
    }
  }
}

std::vector<Patch> RouteFinder::fetch_route(const std::optional<Digest>& held,
                                            const Version& wanted, const Needs& needs,
                                            bool leave_large) {
  if (area_ != nullptr) history_.at_hand = area_->progress();
  while (true) {
    for (const Arriving& each : std::exchange(arriving_, {})) patches_.erase(each.link.object.key);
    Route route = plan(held, wanted);
    std::vector<Patch> chain;
    if (!route.links.empty() && is_start(route.links.front())) {
      route.links.erase(route.links.begin());
      if (start_.empty()) open_start(route.links.front());
      if (start_.empty()) continue;
      chain = start_;
    }
    const size_t unusable = history_.unusable.size();
    download_missing(route, needs, leave_large);
    if (history_.unusable.size() != unusable) continue;
    std::map<std::string, Patch> kept;
    for (const StoredLink& link : route.links)
      chain.push_back(kept.emplace(link.object.key, patches_.at(link.object.key)).first->second);
    patches_ = std::move(kept);
    return chain;
  }
}

std::vector<Patch> RouteFinder::fetch(const std::optional<Digest>& held, const Version& wanted,
                                      const Needs& needs) {
  return fetch_route(held, wanted, needs, false);
}

std::vector<Patch> RouteFinder::start_fetch(const std::optional<Digest>& held,
                                            const Version& wanted) {
  // A thread that decodes a patch during its download needs a connection of its own.
  return fetch_route(held, wanted, {},
                     !context_.store().is_local() && context_.store().connections() > 1);
}

bool RouteFinder::finish_fetch() {
  // A chain is replayed a cell at a time, so all its patches are downloaded side by side. A Touch
  // is a one-byte read that fetches a chunk.
  struct Touch {
    double share;
    const StoredLink* link;
    const Blob* blob;
    uint64_t offset;
  };
  std::vector<Touch> touches;
  const auto add = [&](const StoredLink& link, const Blob& blob, double from) {
    for (uint64_t at = 0; at < blob.size() + kTouchBytes - 1; at += kTouchBytes)
      touches.push_back({from + static_cast<double>(at) / static_cast<double>(blob.size()), &link,
                         &blob, std::min(at, blob.size() - 1)});
  };
  for (const auto& [link, objects] : arriving_) {
    add(link, patches_.at(link.object.key).blob(), 0);
    // Where the parts of several ranks alternate, the pass above skips some chunks.
    for (const Downloaded& object : objects) add(link, *object.blob, 2);
  }
  std::ranges::stable_sort(touches, {}, &Touch::share);
  std::mutex mutex;
  std::atomic<bool> is_sound = true;
  parallel_for(touches.size(), context_.store().connections(), [&](size_t i, unsigned /*worker*/) {
    try {
      uint8_t byte = 0;
      if (is_sound) touches[i].blob->read(touches[i].offset, {&byte, 1});
    } catch (const Error& error) {
      const std::scoped_lock lock(mutex);
      strike_out(*touches[i].link, error);
      is_sound = false;
    }
  });
  if (is_sound) arriving_.clear();
  return is_sound;
}

}  // namespace weightpulse
