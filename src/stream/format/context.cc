#include "stream/format/context.h"

#include "base/text.h"

namespace weightpulse {

bool is_bad_data(const Error& error) {
  return error.kind() == ErrorKind::kNotFound || error.kind() == ErrorKind::kCorruptData ||
         error.kind() == ErrorKind::kTrustError;
}

StreamContext::StreamContext(std::shared_ptr<Store> store, StreamOptions options)
    : store_(std::move(store)), options_(std::move(options)), keyring_(options_) {
  if (!store_) throw InvalidArgument("the store is null");
}

void StreamContext::warn(const std::string& message) const {
  if (options_.warn) options_.warn(message);
}

std::string StreamContext::label(const std::string& key) const {
  return concat(quote(key), " of ", store_->name());
}

}  // namespace weightpulse
