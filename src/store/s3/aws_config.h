#pragma once

#include <weightpulse/store.h>

#include <map>
#include <mutex>

#include "base/interrupt.h"

namespace weightpulse {

/// The AWS settings of this process: from environment variables first, then from the chosen
/// profile.
class AwsConfig {
 public:
  explicit AwsConfig(const StoreOptions& options);

  const std::string& region() const { return region_; }
  /// Empty for AWS itself.
  const std::string& endpoint() const { return endpoint_; }
  /// "auto", "path" or "virtual".
  const std::string& addressing() const { return addressing_; }
  const std::string& ca_file() const { return ca_file_; }

  /// Empty if there are no credentials, in which case requests go unsigned. Files are read again
  /// every minute, and a `credential_process` is run again before its answer expires.
  std::optional<Credentials> credentials();
  /// Makes the next call to `credentials` look the credentials up again.
  void expire();

 private:
  using Profile = std::map<std::string, std::string>;
  static Profile read_profile();
  void refresh();

  std::function<Credentials()> callback_;
  bool is_anonymous_;
  Seconds timeout_;
  std::string region_;
  std::string endpoint_;
  std::string addressing_;
  std::string ca_file_;
  Mutex mutex_;
  std::optional<Credentials> credentials_;
  Clock::time_point good_until_;
};

}  // namespace weightpulse
