#include "reports.h"

namespace weightpulse::cli {
namespace {

double ratio(uint64_t a, uint64_t b) {
  return b == 0 ? 0 : static_cast<double>(a) / static_cast<double>(b);
}

}  // namespace

Json json_of(const Patch& patch) {
  const std::optional<Digest> base = patch.base();
  return {{"kind", base ? "patch" : "anchor"},
          {"codec", to_string(patch.codec())},
          {"base", base ? Json(base->hex()) : Json()},
          {"target", patch.target().hex()},
          {"bytes", patch.blob().size()},
          {"dense_bytes", patch.dense_bytes()},
          {"changed", patch.changed()},
          {"elements", patch.elements()}};
}

Json json_of(const Version& version) {
  Json data = {{"sequence", version.sequence},
               {"step", version.step},
               {"digest", version.digest.hex()},
               {"time", version.time},
               {"epoch", version.epoch}};
  if (!version.metadata.empty()) data["metadata"] = Json::parse(version.metadata);
  return data;
}

Json json_of(const Link& link) {
  return {{"kind", link.start == 0 ? "anchor" : "patch"},
          {"start", link.start},
          {"end", link.end},
          {"bytes", link.bytes}};
}

Json json_of(const StreamInfo& stream) {
  Json out = {{"kind", "stream"},
              {"id", stream.id},
              {"is_signed", stream.is_signed},
              {"is_encrypted", stream.is_encrypted},
              {"dense_bytes", stream.dense_bytes},
              {"join_bytes", stream.join_bytes}};
  for (const Version& version : stream.versions) out["versions"].push_back(json_of(version));
  for (const Link& link : stream.links) out["links"].push_back(json_of(link));
  if (stream.links.empty()) out["links"] = Json::array();
  if (!stream.start_from.empty()) out["start_from"] = stream.start_from;
  out["tags"] = Json::object();
  for (const auto& [name, version] : stream.tags) out["tags"][name] = json_of(version);
  return out;
}

std::string text_of_size(uint64_t bytes, uint64_t dense_bytes, uint64_t changed, uint64_t elements,
                         bool is_anchor) {
  const std::string size =
      human_bytes(bytes) + ", " +
      (2 * bytes < dense_bytes ? fixed(ratio(dense_bytes, bytes), 1) + "x smaller than dense"
                               : fixed(ratio(bytes, dense_bytes), 2) + " of dense");
  if (is_anchor) return "anchor of " + size;
  return "patch of " + size + "; " + std::to_string(changed) + " of " + std::to_string(elements) +
         " elements changed (" + fixed(100 * ratio(changed, elements), 2) + "%)";
}

std::string text_of(const Patch& patch) {
  return text_of_size(patch.blob().size(), patch.dense_bytes(), patch.changed(), patch.elements(),
                      !patch.base());
}

std::string text_of(const Version& version) {
  return "version " + std::to_string(version.sequence) + " (step " + std::to_string(version.step) +
         (version.epoch == 0 ? "" : ", epoch " + std::to_string(version.epoch)) + ", digest " +
         version.digest.hex().substr(0, 8) + ")";
}

std::string text_of(const Link& link) {
  return (link.start == 0 ? "anchor " : "patch " + std::to_string(link.start) + "->") +
         std::to_string(link.end) + ", " + human_bytes(link.bytes);
}

Json json_of(const Synced& synced) {
  const double lag =
      Seconds(std::chrono::system_clock::now().time_since_epoch()).count() - synced.version.time;
  Json data = json_of(synced.version);
  data.update({{"bytes", synced.bytes},
               {"patches", synced.patches},
               {"from_anchor", synced.from_anchor},
               {"repaired", synced.repaired},
               {"lag_seconds", lag}});
  return data;
}

std::string text_of(const Synced& synced) {
  std::string route = synced.from_anchor ? "an anchor" : "";
  if (synced.patches != 0) {
    route += (route.empty() ? "" : " and ") + std::to_string(synced.patches) +
             (synced.patches == 1 ? " patch" : " patches");
  }
  route = route.empty() ? "already held" : route + ", " + human_bytes(synced.bytes);
  return text_of(synced.version) + ": " + route + (synced.repaired ? ", repaired" : "") + "; lag " +
         fixed(json_of(synced)["lag_seconds"], 1) + " s";
}

void report_written(Console& console, const Patch& patch, const std::string& path) {
  Json data = json_of(patch);
  data["path"] = path;
  console.result(data, path + ": " + text_of(patch));
}

}  // namespace weightpulse::cli
