#include "stream/format/context.h"

#include "base/text.h"

namespace weightpulse {

bool is_bad_data(const Error& error) {
  return error.kind() == ErrorKind::kNotFound || error.kind() == ErrorKind::kCorruptData ||
         error.kind() == ErrorKind::kTrustError;
}

StreamContext::StreamContext(std::shared_ptr<Store> store, StreamOptions options)
    : options_(std::move(options)),
      store_(std::move(store), options_.warn),
      keyring_(options_),
      faults_(options_.warn) {
  options_.stream_id = lower_case(options_.stream_id);
}

void StreamContext::warn_once(const Error& fault, std::string_view remedy) const {
  // A relay's outage is no fault of the key, and matters only if no route is left.
  if (dynamic_cast<const Unavailable*>(&fault) == nullptr)
    faults_.report(concat(fault.what(), "; ", remedy), fault.what());
}

void StreamContext::warn(const std::string& message) const {
  if (options_.warn) options_.warn(message);
}

std::string StreamContext::label(const std::string& key) const {
  return concat(quote(key), " of ", store_.name());
}

}  // namespace weightpulse
