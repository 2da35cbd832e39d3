#pragma once

#include <weightpulse/error.h>

#include "stream/keys.h"
#include "stream/record.h"

namespace weightpulse {

/// Whether the stored bytes are missing, damaged or forged, so that others may serve instead.
bool is_bad_data(const Error& error);

/// The records and catalogs of a stream, checked as they are read. Threads may share it.
class Ledger {
 public:
  Ledger(std::shared_ptr<Store> store, StreamOptions options);

  Store& store() const { return *store_; }
  const Keys& keys() const { return keys_; }
  const Execution& execution() const { return options_.execution; }
  void warn(const std::string& message) const;

  /// Parses the bytes of the head.
  Record open_head(ByteView sealed) const;
  /// What the head says, which may lag. Throws NotFound if there is none.
  Record head() const;
  /// The record that was really committed last, found by looking past the head. Mends the head.
  std::optional<Record> newest() const;
  /// Throws NotFound, CorruptData or TrustError.
  Record record(const std::string& stream, uint64_t sequence) const;

  /// Makes `record` the commit of its version, or returns the record that got there first.
  /// Throws StoreError if it is unknown whether that happened. Does not move the head.
  Record commit(const Record& record, Bytes& sealed, bool single_writer) const;

  /// The catalog as readers see it, which may lag. A bad one counts as empty, with a warning.
  Catalog catalog(const std::string& stream) const;
  /// Moves on to any later generations, without listing, and returns whether there were any. A slow
  /// writer may overwrite the copy with an older one, and die before it mends that.
  bool look_past(Catalog& known) const;
  /// The catalog that was really committed last.
  Catalog newest_catalog(const std::string& stream) const;
  /// Commits what `change` makes of the newest catalog, again if somebody else got there first.
  /// `change` returns whether it changed anything.
  Catalog change_catalog(const Record& head, const std::function<bool(Catalog&)>& change) const;

  /// Throws TrustError if what we write would break a signed stream for its readers.
  void check_can_write(const Record& head) const;
  [[noreturn]] void throw_empty() const;

 private:
  std::string label(const std::string& key) const;
  std::optional<Bytes> get(const std::string& key, bool immutable = false) const;
  Record open_record(ByteView sealed, const std::string& key) const;
  Record open_numbered(ByteView sealed, const std::string& stream, uint64_t sequence) const;
  Catalog open_catalog(ByteView sealed, const std::string& key, const std::string& stream) const;
  Catalog numbered_catalog(const std::string& stream, uint64_t generation) const;
  uint64_t highest_listed(const char* folder) const;

  std::shared_ptr<Store> store_;
  StreamOptions options_;
  Keys keys_;
};

}  // namespace weightpulse
