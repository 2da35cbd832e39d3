#include "store/s3/aws_signature.h"

#include <array>

#include "base/crypto.h"
#include "base/text.h"

namespace weightpulse {

void sign_for_s3(const HttpRequest& request, const Credentials& credentials,
                 const std::string& region, std::time_t now, Headers& headers) {
  const std::string_view url = std::string_view(request.url).substr(request.url.find("://") + 3);
  const size_t path_at = url.find('/');
  const size_t query_at = std::min(url.find('?'), url.size());
  std::tm parts = {};
  std::array<char, 32> text = {};
  const std::string moment(text.data(), std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ",
                                                      ::gmtime_r(&now, &parts)));
  const std::string body_hash = to_hex(sha256(request.body));
  headers["host"] = url.substr(0, path_at);
  headers["x-amz-date"] = moment;
  headers["x-amz-content-sha256"] = body_hash;
  if (!credentials.session_token.empty())
    headers["x-amz-security-token"] = credentials.session_token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : headers) {
    lines += concat(name, ":", value, "\n");
    names += concat(names.empty() ? "" : ";", name);
  }
  const std::string canonical = concat(
      request.method, "\n", url.substr(path_at, query_at - path_at), "\n",
      url.substr(std::min(query_at + 1, url.size())), "\n", lines, "\n", names, "\n", body_hash);
  const std::string scope = concat(moment.substr(0, 8), "/", region, "/s3/aws4_request");
  const std::string secret = "AWS4" + credentials.secret_key;
  Bytes key(secret.begin(), secret.end());
  for (const std::string_view part : split(scope, '/')) {
    const Sha256 next = hmac_sha256(key, as_bytes(part));
    key.assign(next.begin(), next.end());
  }
  const std::string statement =
      concat("AWS4-HMAC-SHA256\n", moment, "\n", scope, "\n", to_hex(sha256(as_bytes(canonical))));
  headers["authorization"] = concat("AWS4-HMAC-SHA256 Credential=", credentials.access_key, "/",
                                    scope, ", SignedHeaders=", names,
                                    ", Signature=", to_hex(hmac_sha256(key, as_bytes(statement))));
}

}  // namespace weightpulse
