#pragma once

#include <ctime>

#include "store/http/client.h"

namespace weightpulse {

/// Adds AWS Signature Version 4 to `headers`, covering them all and the body. The URL must already
/// be canonical: escaped by `percent_encode`, with a sorted query in which every name has a "=".
/// libcurl has a signer, but what it does with a URL and the body differs between its releases.
void sign_for_s3(const HttpRequest& request, const Credentials& credentials,
                 const std::string& region, std::time_t now, Headers& headers);

}  // namespace weightpulse
