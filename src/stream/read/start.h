#pragma once

#include "stream/read/route_finder.h"

namespace weightpulse {

/// The weights that StreamOptions::start_from names: a checkpoint, or a version of another stream.
/// The other stream is read with the same keys.
class Start {
 public:
  /// `context` must outlive this object. Throws NotFound.
  explicit Start(const StreamContext& context);

  /// Tells people which weights these are. Never contains a secret.
  const std::string& name() const { return name_; }
  /// The other stream, or null for a checkpoint.
  const StreamContext* parent() const { return parent_.get(); }
  /// The other stream's version.
  const Record& record() const { return record_; }
  /// The checkpoint, tied and rounded as `schema` asks. Throws SchemaMismatch.
  std::shared_ptr<const Source> checkpoint(const Schema& schema) const;
  /// An anchor, and any patches, that lead to the weights. Throws BaseMismatch unless the weights
  /// have `digest`.
  std::vector<Patch> patches(const Schema& schema, const Digest& digest) const;

 private:
  const StreamContext& context_;
  std::string name_;
  std::unique_ptr<StreamContext> parent_;
  Record head_;
  Record record_;
};

}  // namespace weightpulse
