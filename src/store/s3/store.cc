#include <weightpulse/error.h>

#include <pugixml.hpp>
#include <set>

#include "base/buffer.h"
#include "base/parallel.h"
#include "base/text.h"
#include "store/http/url.h"
#include "store/s3/aws_config.h"
#include "store/s3/aws_signature.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

constexpr uint64_t kPartBytes = 8 << 20;
constexpr uint64_t kMaxParts = 10'000;
constexpr unsigned kUploadThreads = 4;
constexpr uint64_t kMaxReplyBytes = 16 << 20;

using Query = std::map<std::string, std::string>;

pugi::xml_document parse_xml(const HttpResponse& response) {
  pugi::xml_document document;
  if (!document.load_buffer(response.body.data(), response.body.size())) document.reset();
  return document;
}

std::string error_code(const HttpResponse& response) {
  return parse_xml(response).child("Error").child_value("Code");
}

StoreOptions with_ca_file(StoreOptions options, const AwsConfig& config) {
  options.ca_file = config.ca_file();
  return options;
}

class S3Store final : public Store {
 public:
  S3Store(std::string_view location, const StoreOptions& options)
      : config_(options),
        client_(with_ca_file(options, config_)),
        name_(concat("s3://", location)) {
    const std::string bucket(location.substr(0, location.find('/')));
    if (bucket.empty() || percent_encode(bucket) != bucket) {
      throw InvalidArgument(
          "an S3 URL is s3://bucket/prefix, with credentials in the AWS variables or a profile");
    }
    for (const std::string_view part : split(location.substr(bucket.size()), '/')) {
      if (!part.empty()) prefix_ += concat(part, "/");
    }
    std::string endpoint = config_.endpoint();
    // A bucket with a dot in its name cannot go in the host name: AWS's certificate does not cover
    // it.
    const bool suits_host = endpoint.empty() && bucket.find('.') == std::string::npos;
    if (endpoint.empty()) {
      endpoint = concat("https://s3.", config_.region(), ".amazonaws.com",
                        config_.region().starts_with("cn-") ? ".cn" : "");
    }
    const bool in_host =
        config_.addressing() == "auto" ? suits_host : config_.addressing() == "virtual";
    bucket_url_ = in_host ? endpoint.insert(endpoint.find("://") + 3, bucket + ".")
                          : concat(endpoint, "/", bucket);
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    HttpResponse response = send({.url = url_of(key), .range = options});
    if (response.status == 404 && error_code(response) != "NoSuchBucket") return std::nullopt;
    return expect_success("read", key, std::move(response)).body;
  }

  void put(const std::string& key, const Blob& bytes) override { write(key, bytes, {}); }

  bool create(const std::string& key, const Blob& bytes) override {
    return write(key, bytes, {{"if-none-match", "*"}});
  }

  void remove(const std::string& key) override {
    HttpResponse response = send({.method = "DELETE", .url = url_of(key)});
    if (response.status != 404) expect_success("delete", key, std::move(response));
  }

  std::vector<std::string> list(const std::string& folder) override {
    check_key(folder);
    Query query = {
        {"list-type", "2"}, {"delimiter", "/"}, {"prefix", concat(prefix_, folder, "/")}};
    std::set<std::string> keys;
    std::set<std::string> tokens;
    while (true) {
      const HttpRequest request = {.url = concat(bucket_url_, "/", encode(query)),
                                   .range = {.length = kMaxReplyBytes}};
      const pugi::xml_document page =
          parse_xml(expect_success("list", folder, send(request, "ListBucketResult")));
      const pugi::xml_node result = page.document_element();
      for (const pugi::xml_node entry : result.children("Contents")) {
        const std::string_view key = entry.child_value("Key");
        if (key.starts_with(query["prefix"]) && !key.ends_with('/'))
          keys.emplace(key.substr(prefix_.size()));
      }
      if (!result.child("IsTruncated").text().as_bool()) return {keys.begin(), keys.end()};
      const std::string token = query["continuation-token"] =
          result.child_value("NextContinuationToken");
      if (token.empty() || !tokens.insert(token).second) {
        throw StoreError(concat("cannot list ", name_, "/", folder,
                                ": the server's pages go round in a circle"));
      }
    }
  }

  std::string name() const override { return name_; }

 private:
  static std::string encode(const Query& query) {
    std::string text;
    for (const auto& [name, value] : query)
      text += concat(text.empty() ? "?" : "&", name, "=", percent_encode(value));
    return text;
  }

  std::string url_of(const std::string& key, const Query& query = {}) const {
    check_key(key);
    return concat(bucket_url_, "/", percent_encode(prefix_ + key, "/"), encode(query));
  }

  /// With a `root`, a success must be XML with that root: S3 can report a failure under a 200.
  HttpResponse send(HttpRequest request, const char* root = nullptr) {
    if (request.method != "GET") request.range.length = kMaxReplyBytes;
    bool refreshed = false;
    const auto sign = [&](const HttpRequest& signed_request, Headers& headers) {
      if (const auto credentials = config_.credentials()) {
        sign_for_s3(signed_request, *credentials, config_.region(), std::time(nullptr), headers);
      }
    };
    const auto retry = [&](const HttpResponse& response) -> std::optional<std::string> {
      if (is_success(response)) {
        if (root == nullptr || !parse_xml(response).child(root).empty()) return std::nullopt;
        return concat("the server answered 200 without a result ", error_code(response));
      }
      std::string code = error_code(response);
      if (code == "RequestTimeout" || (response.status == 409 && request.method == "PUT"))
        return code;
      if ((response.status == 400 || response.status == 403) && !std::exchange(refreshed, true)) {
        config_.expire();
        return code;
      }
      return std::nullopt;
    };
    return client_.send(request, {sign, retry});
  }

  HttpResponse expect_success(std::string_view action, const std::string& key,
                              HttpResponse response) {
    if (is_success(response)) return response;
    // The message quotes only the error's code, since servers put signatures and tokens in the rest
    // of the reply.
    std::string message =
        concat("cannot ", action, " ", name_, name_.ends_with('/') ? "" : "/", key,
               ": the server answered ", response.status, " ", error_code(response).substr(0, 64));
    const std::string& region = response.headers["x-amz-bucket-region"];
    if (!region.empty() && region != config_.region()) {
      message += concat("; the bucket is in ", quote(region), ", so set AWS_REGION");
    } else if (response.status == 403) {
      message += config_.credentials()
                     ? "; check the credentials, which need s3:ListBucket too"
                     : "; no AWS credentials were found, so set AWS_ACCESS_KEY_ID or AWS_PROFILE";
    }
    const std::string code = error_code(response);
    if (action == "read" && response.status == 403 && (code == "AccessDenied" || code.empty()))
      throw Forbidden(message);
    throw StoreError(message);
  }

  bool holds(const std::string& key, const Blob& bytes) {
    for (uint64_t offset = 0; offset <= bytes.size(); offset += kPartBytes) {
      const ReadOptions range = {.offset = offset, .length = kPartBytes};
      if (get(key, range) != read_range(bytes, range)) return false;
    }
    return true;
  }

  /// Returns false if the condition failed.
  bool write(const std::string& key, const Blob& bytes, const Headers& condition) {
    Headers headers = condition;
    // Without this header, a CDN would cache a replaceable key for a day.
    if (is_replaceable(key)) headers["cache-control"] = "no-cache";
    HttpResponse response;
    if (bytes.size() <= 2 * kPartBytes) {
      const Bytes body = bytes.read_all();
      response = send({.method = "PUT", .url = url_of(key), .headers = headers, .body = body});
    } else {
      response = write_in_parts(key, bytes, condition);
    }
    // If a try succeeded but its reply was lost, the retry fails on the object that we wrote
    // ourselves.
    if (!is_success(response) && response.retried &&
        (response.status == 412 || response.status == 404) && holds(key, bytes)) {
      return true;
    }
    if (response.status == 412) return false;
    if (response.status == 501 && condition.contains("if-none-match")) {
      throw StoreError(
          concat(name_,
                 " answered 501 to a create-only write (If-None-Match), so it has none; "
                 "for a stream with one publisher, set single_writer (--single-writer)"));
    }
    expect_success("write", key, std::move(response));
    return true;
  }

  HttpResponse write_in_parts(const std::string& key, const Blob& bytes, const Headers& condition) {
    const HttpResponse started =
        expect_success("write", key,
                       send({.method = "POST", .url = url_of(key, {{"uploads", ""}})},
                            "InitiateMultipartUploadResult"));
    const std::string id = parse_xml(started).document_element().child_value("UploadId");
    try {
      const std::string parts = upload_parts(key, id, bytes);
      HttpResponse response = send({.method = "POST",
                                    .url = url_of(key, {{"uploadId", id}}),
                                    .headers = condition,
                                    .body = as_bytes(parts)},
                                   "CompleteMultipartUploadResult");
      if (!is_success(response)) abort_upload(key, id);
      return response;
    } catch (const Error&) {
      abort_upload(key, id);
      throw;
    }
  }

  /// Returns the XML that completes the upload. Parts are equal in size, as R2 demands.
  std::string upload_parts(const std::string& key, const std::string& id, const Blob& bytes) {
    const uint64_t part_bytes = std::max(kPartBytes, divide_up(bytes.size(), kMaxParts));
    std::vector<std::string> tags(divide_up(bytes.size(), part_bytes));
    parallel_for(tags.size(), kUploadThreads, [&](size_t part, unsigned /*worker*/) {
      const Bytes body = read_range(bytes, {.offset = part * part_bytes, .length = part_bytes});
      const std::string url = url_of(key, {{"partNumber", concat(part + 1)}, {"uploadId", id}});
      tags[part] = expect_success("write", key, send({.method = "PUT", .url = url, .body = body}))
                       .headers["etag"];
    });
    pugi::xml_document document;
    pugi::xml_node root = document.append_child("CompleteMultipartUpload");
    for (size_t part = 0; part < tags.size(); ++part) {
      pugi::xml_node node = root.append_child("Part");
      node.append_child("PartNumber").text().set(concat(part + 1).c_str());
      node.append_child("ETag").text().set(tags[part].c_str());
    }
    std::ostringstream text;
    document.save(text, "", pugi::format_raw);
    return text.str();
  }

  /// Tries briefly to abort the upload, even when interrupted. Parts left behind cost money, but
  /// reporting the first error matters more.
  void abort_upload(const std::string& key, const std::string& id) noexcept {
    try {
      const InterruptScope brief([deadline = deadline_after(Seconds(2))] {
        if (Clock::now() > deadline) throw Cancelled("out of time");
      });
      send({.method = "DELETE", .url = url_of(key, {{"uploadId", id}})});
    } catch (...) {  // NOLINT(bugprone-empty-catch): a bucket's lifecycle rule is the fallback.
    }
  }

  AwsConfig config_;
  HttpClient client_;
  std::string name_;
  std::string prefix_;
  std::string bucket_url_;
};

}  // namespace

std::shared_ptr<Store> s3_store(std::string_view location, const StoreOptions& options) {
  return std::make_shared<S3Store>(location, options);
}

}  // namespace weightpulse
