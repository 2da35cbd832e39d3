#include "stream/navigator.h"

#include "base/parallel.h"
#include "base/text.h"
#include "patch/container.h"
#include "stream/objects.h"
#include "stream/splice.h"

namespace weightpulse {
namespace {

constexpr uint64_t kLargestBatch = 32;
constexpr unsigned kConnections = 8;
// Without a catalog, this is how the start of a pruned stream shows.
constexpr uint64_t kLongestGap = 1024;

std::string label_of(const Edge& edge) {
  return edge.from == 0 ? concat("anchor ", edge.to) : concat("patch ", edge.from, "->", edge.to);
}

/// Opens the patch of `edge` from the results for its objects.
Patch open_edge(const Edge& edge, std::span<const Downloaded> results) {
  std::vector<std::shared_ptr<const Blob>> blobs;
  for (const Downloaded& result : results) {
    if (result.fault) std::rethrow_exception(result.fault);
    blobs.push_back(result.blob);
  }
  Patch patch = open_patch(edge.parts.empty() ? blobs.front() : open_splice(std::move(blobs)),
                           label_of(edge));
  if (patch.target() != edge.target ||
      patch.base() != (edge.from != 0 ? std::optional(edge.base) : std::nullopt)) {
    throw CorruptData(concat(label_of(edge), " does not have the digests that its record names"));
  }
  return patch;
}

/// Reads the needed segments of a patch that downloads as it is read.
void read_needed(const Container& patch, const Navigator::Needs& needs) {
  const Index& index = patch.index();
  std::vector<const Segment*> needed;
  for (size_t t = 0; t < index.schema.size(); ++t) {
    for (const Segment& segment : index.segments_of(t)) {
      if (needs(index.schema[t].name, segment.range)) needed.push_back(&segment);
    }
  }
  // Neighbours share a chunk, so each connection takes a stretch of its own.
  parallel_for(kConnections, kConnections, [&](size_t stretch, unsigned /*worker*/) {
    Buffer<uint8_t> scratch;
    for (size_t i = stretch * needed.size() / kConnections;
         i < (stretch + 1) * needed.size() / kConnections; ++i)
      patch.read(*needed[i], scratch);
  });
}

}  // namespace

Navigator::Navigator(const Ledger& ledger, const Record& head, std::optional<Catalog> catalog)
    : ledger_(ledger),
      newest_(head.version.sequence),
      history_{{head.stream}},
      has_catalog_(catalog),
      // Far away, a round trip costs more than a few records that turn out not to be needed.
      batch_(ledger.store().is_local() ? 1 : 4) {
  if (catalog) history_.catalog = std::move(*catalog);
  history_.records[newest_] = head;
}

void Navigator::read_catalog() {
  if (!has_catalog_) history_.catalog = ledger_.catalog(history_.catalog.stream);
  has_catalog_ = true;
}

void Navigator::note_fault(const std::exception_ptr& fault) {
  if (!fault_) fault_ = fault;
}

void Navigator::throw_any_fault() const {
  if (fault_) std::rethrow_exception(fault_);
}

void Navigator::read_records(uint64_t last, uint64_t count) {
  std::vector<uint64_t> wanted;
  for (uint64_t sequence = last; sequence >= history_.catalog.oldest() && last - sequence < count;
       --sequence) {
    if (!history_.records.contains(sequence)) wanted.push_back(sequence);
  }
  std::vector<std::optional<Record>> records(wanted.size());
  std::vector<std::exception_ptr> faults(wanted.size());
  parallel_for(wanted.size(), ledger_.store().is_local() ? 1 : kConnections,
               [&](size_t i, unsigned /*worker*/) {
                 try {
                   records[i] = ledger_.record(history_.catalog.stream, wanted[i]);
                 } catch (const Error& error) {
                   if (!is_bad_data(error)) throw;
                   faults[i] = std::current_exception();
                 }
               });
  for (size_t i = 0; i < wanted.size(); ++i) {
    std::optional<Record>& record = records[i];
    const auto later = history_.records.find(wanted[i] + 1);
    const Record* successor =
        later != history_.records.end() && later->second ? &*later->second : nullptr;
    if (record && successor != nullptr && successor->previous != record->hash) {
      faults[i] = std::make_exception_ptr(
          TrustError(concat("version ", wanted[i], " of ", ledger_.store().name(),
                            " is not the one that its successor names")));
      record.reset();
    }
    note_fault(faults[i]);
    history_.records[wanted[i]] = std::move(record);
  }
}

const History& Navigator::read_all() {
  read_catalog();
  ledger_.look_past(history_.catalog);
  uint64_t gap = 0;
  for (uint64_t sequence = newest_; sequence >= history_.catalog.oldest() && gap < kLongestGap;
       --sequence) {
    if (!history_.records.contains(sequence)) read_records(sequence, kLargestBatch);
    gap = history_.records[sequence] ? 0 : gap + 1;
  }
  return history_;
}

const Record& Navigator::record(uint64_t sequence) {
  read_catalog();
  read_records(sequence, 1);
  const auto found = history_.records.find(sequence);
  if (found != history_.records.end()) {
    if (const std::optional<Record>& record = found->second) return *record;
  }
  throw_any_fault();
  throw NotFound(
      concat("version ", sequence, " of ", ledger_.store().name(), " is no longer retained"));
}

const Record& Navigator::find_step(int64_t step) {
  read_catalog();
  const uint64_t oldest = std::min(history_.catalog.oldest(), newest_);
  for (uint64_t sequence = newest_; sequence >= oldest; --sequence) {
    if (!history_.records.contains(sequence)) read_records(sequence, kLargestBatch);
    // An unreadable record might be the answer, so the search may not pass one.
    if (const Record& candidate = record(sequence); candidate.version.step == step)
      return candidate;
  }
  throw NotFound(concat(ledger_.store().name(), " has no version at step ", step,
                        "; the retained ones run from step ", record(oldest).version.step,
                        " to step ", record(newest_).version.step));
}

Route Navigator::plan(const std::optional<Digest>& held, const Version& wanted) {
  // The usual case, one step behind, needs neither the catalog nor another record.
  if (!has_catalog_) {
    Route route = plan_sync(history_, held, wanted);
    if (route.status == Route::kFound && (route.edges.empty() || route.edges.front().from != 0))
      return route;
  }
  read_catalog();
  while (true) {
    Route route = plan_sync(history_, held, wanted);
    if (route.status == Route::kFound) return route;
    if (route.status == Route::kImpossible) {
      if (ledger_.look_past(history_.catalog)) continue;
      break;
    }
    read_records(route.needed, batch_);
    batch_ = std::min(2 * batch_, kLargestBatch);
  }
  throw_any_fault();
  throw NotFound(concat("no retained anchor leads to version ", wanted.sequence, " of ",
                        ledger_.store().name()));
}

void Navigator::download_missing(const Route& route, const Needs& needs,
                                 std::map<std::string, Patch>& patches) {
  std::vector<const Edge*> edges;
  std::vector<ObjectRef> objects;
  for (const Edge& edge : route.edges) {
    if (patches.contains(edge.object.key)) continue;
    edges.push_back(&edge);
    std::ranges::move(edge.objects(), std::back_inserter(objects));
  }
  const std::vector<Downloaded> results =
      needs ? download_lazily(ledger_, objects, downloaded_) : download(ledger_, objects);
  for (size_t i = 0, first = 0; i < edges.size(); first += 1 + edges[i++]->parts.size()) {
    const Edge& edge = *edges[i];
    try {
      Patch patch = open_edge(edge, std::span(results).subspan(first, 1 + edge.parts.size()));
      if (needs) {
        read_needed(patch.container(), needs);
      } else {
        *downloaded_ += edge.bytes();
      }
      patches.emplace(edge.object.key, std::move(patch));
    } catch (const Error& error) {
      if (!is_bad_data(error)) throw;
      if (history_.unusable.empty()) {
        ledger_.warn(concat(error.what(), "; looking for another route"));
        // A bad object on the route says more than a bad record beside it.
        fault_ = std::current_exception();
      }
      history_.unusable.insert(edge.object.key);
    }
  }
}

std::vector<Patch> Navigator::fetch(const std::optional<Digest>& held, const Version& wanted,
                                    const Needs& needs) {
  std::map<std::string, Patch> patches;
  while (true) {
    const Route route = plan(held, wanted);
    const size_t unusable = history_.unusable.size();
    download_missing(route, needs, patches);
    if (history_.unusable.size() != unusable) continue;
    std::vector<Patch> chain;
    chain.reserve(route.edges.size());
    for (const Edge& edge : route.edges) chain.push_back(patches.at(edge.object.key));
    return chain;
  }
}

}  // namespace weightpulse
