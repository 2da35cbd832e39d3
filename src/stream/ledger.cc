#include "stream/ledger.h"

#include "base/text.h"
#include "stream/envelope.h"
#include "stream/layout.h"

namespace weightpulse {

using layout::numbered;

bool is_bad_data(const Error& error) {
  return error.kind() == ErrorKind::kNotFound || error.kind() == ErrorKind::kCorruptData ||
         error.kind() == ErrorKind::kTrustError;
}

Ledger::Ledger(std::shared_ptr<Store> store, StreamOptions options)
    : store_(std::move(store)), options_(std::move(options)), keys_(options_) {
  if (!store_) throw InvalidArgument("the store is null");
}

void Ledger::warn(const std::string& message) const {
  if (options_.warn) options_.warn(message);
}

std::string Ledger::label(const std::string& key) const {
  return concat(quote(key), " of ", store_->name());
}

std::optional<Bytes> Ledger::get(const std::string& key, bool immutable) const {
  return store_->get(key, {.length = layout::kMostRecordBytes, .immutable = immutable});
}

void Ledger::throw_empty() const {
  throw NotFound(concat("nothing has been published to ", store_->name(),
                        "; check the URL, or wait for the trainer"));
}

void Ledger::check_can_write(const Record& head) const {
  if (head.is_signed && !keys_.signs()) {
    throw TrustError(
        concat(store_->name(), " is a signed stream, so writing to it needs a signing key"));
  }
}

Record Ledger::open_record(ByteView sealed, const std::string& key) const {
  const Unsealed unsealed = unseal(sealed, keys_, label(key));
  Record record = parse_record(unsealed.body, label(key));
  if (!options_.stream_id.empty() && record.stream != options_.stream_id) {
    throw TrustError(concat(label(key), " belongs to stream ", quote(record.stream), ", not ",
                            quote(options_.stream_id)));
  }
  record.hash = to_hex(sha256(sealed));
  record.is_signed = unsealed.is_signed;
  return record;
}

Record Ledger::open_numbered(ByteView sealed, const std::string& stream, uint64_t sequence) const {
  const std::string key = numbered(layout::kVersions, sequence);
  Record record = open_record(sealed, key);
  if ((!stream.empty() && record.stream != stream) || record.version.sequence != sequence) {
    throw TrustError(concat(label(key), " is really version ", record.version.sequence,
                            " of stream ", quote(record.stream)));
  }
  return record;
}

Record Ledger::open_head(ByteView sealed) const { return open_record(sealed, layout::kHead); }

Record Ledger::head() const {
  const std::optional<Bytes> sealed = get(layout::kHead);
  if (!sealed) throw_empty();
  return open_head(*sealed);
}

Record Ledger::record(const std::string& stream, uint64_t sequence) const {
  const std::string key = numbered(layout::kVersions, sequence);
  // A cache may hold a bad copy or a stale "not found", so the second try goes past it.
  for (bool cached = true;; cached = false) {
    try {
      const std::optional<Bytes> sealed = get(key, cached);
      if (!sealed) throw NotFound(concat(label(key), " is missing"));
      return open_numbered(*sealed, stream, sequence);
    } catch (const Error& error) {
      if (!cached || !is_bad_data(error)) throw;
    }
  }
}

uint64_t Ledger::highest_listed(const char* folder) const {
  uint64_t highest = 0;
  for (const std::string& key : store_->list(folder))
    highest = std::max(highest, layout::number_of(key).value_or(0));
  return highest;
}

std::optional<Record> Ledger::newest() const {
  std::optional<Record> newest;
  try {
    if (const std::optional<Bytes> sealed = get(layout::kHead)) newest = open_head(*sealed);
  } catch (const CorruptData& error) {
    if (highest_listed(layout::kVersions) == 0) throw;
    warn(concat(error.what(), "; writing it again"));
  }
  std::optional<Bytes> ahead;
  uint64_t next = newest ? newest->version.sequence + 1
                         : std::max<uint64_t>(1, highest_listed(layout::kVersions));
  for (; const std::optional<Bytes> sealed = get(numbered(layout::kVersions, next)); ++next) {
    newest = open_numbered(*sealed, newest ? newest->stream : "", next);
    ahead = sealed;
  }
  if (ahead) store_->put(layout::kHead, BlobView(*ahead));
  return newest;
}

Record Ledger::commit(const Record& record, Bytes& sealed, bool single_writer) const {
  const uint64_t sequence = record.version.sequence;
  const std::string key = numbered(layout::kVersions, sequence);
  sealed = seal(to_json(record), keys_);
  std::optional<Bytes> stored;
  try {
    // Where creates overwrite, looking first still catches all but a true race.
    if (single_writer) stored = get(key);
    if (!stored) stored = store_->create(key, BlobView(sealed)) ? sealed : get(key);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kStoreError && error.kind() != ErrorKind::kIoError) throw;
    try {
      stored = get(key);
    } catch (const Error& second) {
      if (second.kind() == ErrorKind::kCancelled) throw;
      throw StoreError(
          concat("it is unknown whether version ", sequence, " was committed: ", error.what()));
    }
    if (!stored) throw;
  }
  if (!stored) throw StoreError(concat(label(key), " could not be created, yet does not exist"));
  return open_numbered(*stored, "", sequence);
}

Catalog Ledger::open_catalog(ByteView sealed, const std::string& key,
                             const std::string& stream) const {
  Catalog catalog = parse_catalog(unseal(sealed, keys_, label(key)).body, label(key));
  if (catalog.stream != stream) throw TrustError(concat(label(key), " belongs to another stream"));
  return catalog;
}

Catalog Ledger::catalog(const std::string& stream) const {
  try {
    if (const auto sealed = get(layout::kCatalogHead))
      return open_catalog(*sealed, layout::kCatalogHead, stream);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    warn(concat(error.what(), "; going on without it"));
  }
  return {stream};
}

Catalog Ledger::numbered_catalog(const std::string& stream, uint64_t generation) const {
  const std::string key = numbered(layout::kCatalogs, generation);
  const std::optional<Bytes> sealed = get(key);
  if (!sealed) throw NotFound(concat(label(key), " is missing"));
  Catalog found = open_catalog(*sealed, key, stream);
  if (found.generation != generation)
    throw TrustError(concat(label(key), " is really generation ", found.generation));
  return found;
}

bool Ledger::look_past(Catalog& known) const {
  const uint64_t first = known.generation;
  try {
    while (true) known = numbered_catalog(known.stream, known.generation + 1);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
  }
  return known.generation != first;
}

Catalog Ledger::newest_catalog(const std::string& stream) const {
  const uint64_t generation = highest_listed(layout::kCatalogs);
  if (generation == 0) return {stream};
  try {
    return numbered_catalog(stream, generation);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    Catalog copy = catalog(stream);
    if (copy.generation != generation) throw;
    return copy;
  }
}

Catalog Ledger::change_catalog(const Record& head,
                               const std::function<bool(Catalog&)>& change) const {
  constexpr int kMostTries = 20;
  check_can_write(head);
  for (int tries = 0; tries < kMostTries; ++tries) {
    Catalog changed = newest_catalog(head.stream);
    if (change(changed)) {
      ++changed.generation;
      const Bytes sealed = seal(to_json(changed), keys_);
      if (sealed.size() > layout::kMostRecordBytes) {
        throw InvalidArgument(
            concat("the catalog of ", store_->name(), " is full; prune the stream"));
      }
      if (!store_->create(numbered(layout::kCatalogs, changed.generation), BlobView(sealed)))
        continue;
    }
    // Another writer may move the copy meanwhile, so it is checked again after each write.
    for (; tries < kMostTries && catalog(head.stream).generation != changed.generation; ++tries) {
      const Bytes sealed = seal(to_json(changed), keys_);
      store_->put(layout::kCatalogHead, BlobView(sealed));
      changed = newest_catalog(head.stream);
    }
    return changed;
  }
  throw Conflict(concat("others keep changing the catalog of ", store_->name()));
}

}  // namespace weightpulse
