#include "store/s3/aws_config.h"

#include <weightpulse/error.h>

#include <cstring>
#include <ctime>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/process.h"
#include "base/text.h"
#include "store/http/url.h"
#include "store/s3/ini.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr Seconds kRereadPeriod{60};
constexpr Seconds kExpiryMargin{300};

/// Returns whether the file has the section.
bool read_section(const fs::path& path, std::string_view wanted,
                  std::map<std::string, std::string>& settings) {
  // People turn a file off by naming /dev/null.
  std::error_code ignored;
  const fs::path file = local_path(path);
  return fs::is_regular_file(file, ignored) &&
         read_ini_section(as_text(read_file(file, 16 << 20)), concat(file), wanted, settings);
}

/// The time left until an RFC 3339 moment.
Seconds time_until(const std::string& moment) {
  std::tm parts = {};
  const char* rest = ::strptime(moment.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest == nullptr) throw StoreError("credential_process gave an Expiration that is not a date");
  rest += std::strspn(rest, ".0123456789");
  std::tm zone = {};
  ::strptime(rest, "%z", &zone);
  return Seconds(static_cast<double>(::timegm(&parts) - zone.tm_gmtoff - std::time(nullptr)));
}

std::string first_of(std::initializer_list<const char*> variables, const std::string& otherwise) {
  for (const char* name : variables) {
    if (const auto value = environment(name)) return *value;
  }
  return otherwise;
}

/// Whether `text` can stand in a signature's scope, or in a host name.
bool is_one_word(std::string_view text) {
  return text.find_first_of("\"'#;,/") == std::string_view::npos &&
         std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; });
}

}  // namespace

AwsConfig::Profile AwsConfig::read_profile() {
  const std::string name = first_of({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}, "default");
  const std::string home = first_of({"HOME"}, "") + "/.aws/";
  const std::string config = first_of({"AWS_CONFIG_FILE"}, home + "config");
  const std::string credentials = first_of({"AWS_SHARED_CREDENTIALS_FILE"}, home + "credentials");
  Profile profile;
  bool found = name == "default";
  if (found) read_section(config, name, profile);
  found = read_section(config, "profile " + name, profile) || found;
  found = read_section(credentials, name, profile) || found;
  if (!found)
    throw InvalidArgument(
        concat("the AWS profile ", quote(name), " is in neither ", config, " nor ", credentials));
  // A profile may keep its endpoints in a [services] section. If that section were ignored or
  // missing, data would go to AWS instead.
  if (const std::string services = profile["services"]; !services.empty()) {
    Profile endpoints;
    if (!read_section(config, "services " + services, endpoints))
      throw InvalidArgument(concat(config, " has no section [services ", printable(services), "]"));
    if (!endpoints["s3.endpoint_url"].empty())
      profile["endpoint_url"] = endpoints["s3.endpoint_url"];
  }
  return profile;
}

AwsConfig::AwsConfig(const StoreOptions& options)
    : callback_(options.credentials),
      is_anonymous_(options.is_anonymous),
      timeout_(options.timeout) {
  Profile profile = read_profile();
  region_ = first_of({"AWS_REGION", "AWS_DEFAULT_REGION"}, profile["region"]);
  if (region_.empty()) region_ = "us-east-1";
  if (!is_one_word(region_)) {
    throw InvalidArgument(
        concat("the AWS region ", quote(region_),
               " must be one word, with no quotes, comment or invisible character"));
  }
  endpoint_ = first_of({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, profile["endpoint_url"]);
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
  if (!endpoint_.empty() && !endpoint_.starts_with("http://") &&
      !endpoint_.starts_with("https://")) {
    throw InvalidArgument(concat("the S3 endpoint ", quote(public_part(endpoint_)),
                                 " must start with http:// or https://"));
  }
  addressing_ = lower_case(first_of({"AWS_S3_ADDRESSING_STYLE"}, profile["s3.addressing_style"]));
  if (addressing_.empty()) addressing_ = "auto";
  if (addressing_ != "auto" && addressing_ != "path" && addressing_ != "virtual") {
    throw InvalidArgument(
        concat("the S3 addressing style ", quote(addressing_), " must be auto, path or virtual"));
  }
  ca_file_ = options.ca_file.empty() ? first_of({"AWS_CA_BUNDLE"}, profile["ca_bundle"])
                                     : local_path(options.ca_file).native();
}

void AwsConfig::refresh() {
  Seconds lifetime = kRereadPeriod;
  Profile profile = read_profile();
  Credentials found = {first_of({"AWS_ACCESS_KEY_ID"}, ""), first_of({"AWS_SECRET_ACCESS_KEY"}, ""),
                       first_of({"AWS_SESSION_TOKEN"}, "")};
  if (found.access_key.empty()) {
    // The keys in a profile with a role are only for assuming the role. Using them directly would
    // act as another identity.
    if (profile.contains("role_arn") || profile.contains("sso_session") ||
        profile.contains("sso_start_url")) {
      throw StoreError(
          "this AWS profile uses a role or SSO; use another profile with "
          "`credential_process = aws configure export-credentials --profile THIS_ONE`");
    }
    found = {profile["aws_access_key_id"], profile["aws_secret_access_key"],
             profile["aws_session_token"]};
  }
  if (const std::string& command = profile["credential_process"];
      found.access_key.empty() && !command.empty()) {
    const json reply =
        json::parse(run_shell(command, "credential_process", {}, true, timeout_), nullptr, false);
    const auto field = [&](const char* name) {
      return reply.contains(name) && reply[name].is_string() ? reply[name].get<std::string>() : "";
    };
    found = {field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")};
    if (found.access_key.empty())
      throw StoreError("credential_process did not print JSON with an AccessKeyId");
    lifetime =
        field("Expiration").empty() ? std::chrono::hours(1) : time_until(field("Expiration"));
    lifetime -= std::min(kExpiryMargin, lifetime / 2);
  }
  if (found.access_key.empty() != found.secret_key.empty()) {
    throw StoreError("AWS credentials need both an access key id and a secret access key");
  }
  credentials_ = found.access_key.empty() ? std::nullopt : std::optional(found);
  good_until_ = deadline_after(lifetime);
}

std::optional<Credentials> AwsConfig::credentials() {
  if (callback_) return callback_();
  if (is_anonymous_) return std::nullopt;
  const auto lock = mutex_.acquire();
  if (Clock::now() >= good_until_) refresh();
  return credentials_;
}

void AwsConfig::expire() {
  const auto lock = mutex_.acquire();
  good_until_ = {};
}

}  // namespace weightpulse
