#include "stream/log/commit_log.h"

#include "base/text.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"

namespace weightpulse {

namespace {

using key_names::numbered;

Record open_record(const StreamContext& context, ByteView sealed, const std::string& key) {
  const Unsealed unsealed = unseal(sealed, context.keyring(), context.label(key));
  Record record = parse_record(unsealed.body, context.label(key));
  if (!context.required_id().empty() && record.stream != context.required_id()) {
    throw TrustError(concat(context.label(key), " belongs to stream ", quote(record.stream),
                            ", not ", quote(context.required_id())));
  }
  record.hash = to_hex(sha256(sealed));
  record.is_signed = unsealed.is_signed;
  return record;
}

Record open_numbered(const StreamContext& context, ByteView sealed, const std::string& stream,
                     uint64_t sequence) {
  const std::string key = numbered(key_names::kVersions, sequence);
  Record record = open_record(context, sealed, key);
  if ((!stream.empty() && record.stream != stream) || record.version.sequence != sequence) {
    throw TrustError(concat(context.label(key), " is really version ", record.version.sequence,
                            " of stream ", quote(record.stream)));
  }
  return record;
}

}  // namespace

std::optional<Bytes> get_sealed(const StreamContext& context, const std::string& key,
                                bool immutable) {
  return context.store().get(key, {.length = key_names::kMaxRecordBytes, .immutable = immutable});
}

void throw_empty(const StreamContext& context) {
  if (const std::optional<std::string> refusal = context.store().refusal())
    throw StoreError(*refusal);
  throw NotFound(concat("nothing has been published to ", context.store().name(),
                        "; check the URL, or wait for the trainer"));
}

void throw_wiped(const StreamContext& context) {
  throw Conflict(concat(context.store().name(),
                        " was wiped or replaced under this publisher; start a new one"));
}

void throw_beaten(const StreamContext& context, const Record& rival) {
  throw Conflict(concat("another publisher committed version ", rival.version.sequence, " (step ",
                        rival.version.step, ") to ", context.store().name(),
                        "; only one may publish to a stream, so stop one or use another URL"));
}

void check_can_write(const StreamContext& context, const Record& head) {
  if (head.is_signed && !context.keyring().signs()) {
    throw TrustError(concat(context.store().name(),
                            " is a signed stream, so writing to it needs a signing key"));
  }
}

Record open_head(const StreamContext& context, ByteView sealed) {
  return open_record(context, sealed, key_names::kHead);
}

Record read_head(const StreamContext& context) {
  const std::optional<Bytes> sealed = get_sealed(context, key_names::kHead);
  if (!sealed) throw_empty(context);
  return open_head(context, *sealed);
}

Record read_record(const StreamContext& context, const std::string& stream, uint64_t sequence,
                   bool afresh) {
  const std::string key = numbered(key_names::kVersions, sequence);
  // A cache may hold a bad copy or a stale "not found", so the second try bypasses caches.
  for (bool cached = !afresh;; cached = false) {
    try {
      const std::optional<Bytes> sealed = get_sealed(context, key, cached);
      if (!sealed) throw NotFound(concat(context.label(key), " is missing"));
      return open_numbered(context, *sealed, stream, sequence);
    } catch (const Error& error) {
      if (!cached || !is_bad_data(error)) throw;
    }
  }
}

void check_not_rolled_back(const StreamContext& context, const Record& head) {
  const uint64_t sequence = head.version.sequence;
  try {
    if (read_record(context, head.stream, sequence, true).hash == head.hash) return;
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    // The record may merely have been pruned or damaged since.
    const Record newest = read_head(context);
    if (newest.stream == head.stream && newest.version.sequence >= sequence) return;
  }
  throw NotFound(concat(context.store().name(),
                        " was rolled back or replaced, and has lost version ", sequence, " (step ",
                        head.version.step, ")"));
}

uint64_t highest_listed(const StreamContext& context, const char* folder) {
  uint64_t highest = 0;
  for (const std::string& key : context.store().list(folder))
    highest = std::max(highest, key_names::number_of(key).value_or(0));
  return highest;
}

bool remove_old_generations(const StreamContext& context, const char* folder, uint64_t own) {
  const std::vector<std::string> keys = context.store().list(folder);
  uint64_t newest = own;
  for (const std::string& key : keys)
    newest = std::max(newest, key_names::number_of(key).value_or(0));
  for (const std::string& key : keys) {
    if (key_names::number_of(key).value_or(newest) + key_names::kKeptGenerations <= newest)
      context.store().remove(key);
  }
  return own + key_names::kKeptGenerations > newest;
}

std::optional<Record> find_newest(const StreamContext& context) {
  std::optional<Record> newest;
  try {
    if (const std::optional<Bytes> sealed = get_sealed(context, key_names::kHead))
      newest = open_head(context, *sealed);
  } catch (const CorruptData& error) {
    if (highest_listed(context, key_names::kVersions) == 0) throw;
    context.warn(concat(error.what(), "; writing it again"));
  }
  std::optional<Bytes> ahead;
  // A late write may have set the head back, to before versions that are pruned by now.
  uint64_t next = std::max(newest ? newest->version.sequence + 1 : 1,
                           highest_listed(context, key_names::kVersions));
  for (; const std::optional<Bytes> sealed =
             get_sealed(context, numbered(key_names::kVersions, next));
       ++next) {
    newest = open_numbered(context, *sealed, newest ? newest->stream : "", next);
    ahead = sealed;
  }
  if (ahead) context.store().put(key_names::kHead, BlobView(*ahead));
  return newest;
}

bool create_sealed(const StreamContext& context, const std::string& key, ByteView sealed,
                   bool single_writer) {
  if (sealed.size() > key_names::kMaxRecordBytes) {
    throw InvalidArgument(concat(context.label(key), " would pass the limit of ",
                                 key_names::kMaxRecordBytes >> 20, " MiB"));
  }
  if (!single_writer) return context.store().create(key, BlobView(sealed));
  if (get_sealed(context, key)) return false;
  context.store().put(key, BlobView(sealed));
  return true;
}

Record commit_record(const StreamContext& context, const Record& record, Bytes& sealed) {
  const uint64_t sequence = record.version.sequence;
  const std::string key = numbered(key_names::kVersions, sequence);
  sealed = seal(to_json(record), context.keyring(), record.format());
  std::optional<Bytes> stored;
  try {
    stored = create_sealed(context, key, sealed, record.single_writer) ? sealed
                                                                       : get_sealed(context, key);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kStoreError && error.kind() != ErrorKind::kIoError) throw;
    try {
      stored = get_sealed(context, key);
    } catch (const Error& second) {
      if (second.kind() == ErrorKind::kCancelled) throw;
      throw StoreError(
          concat("it is unknown whether version ", sequence, " was committed: ", error.what()));
    }
    if (!stored) throw;
  }
  if (!stored)
    throw StoreError(concat(context.label(key), " could not be created, yet does not exist"));
  return open_numbered(context, *stored, "", sequence);
}

}  // namespace weightpulse
