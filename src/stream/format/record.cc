#include "stream/format/record.h"

#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using nlohmann::json;

void require(bool holds, const char* otherwise) {
  if (!holds) throw CorruptData(otherwise);
}

uint64_t read_count(const json& value) {
  require(value.is_number_unsigned(), "a count is not a whole number");
  return value.get<uint64_t>();
}

Digest read_digest(const json& value) {
  const Bytes bytes = from_hex(value.get<std::string>()).value_or(Bytes());
  Digest digest;
  require(bytes.size() == digest.bytes.size(), "a digest is malformed");
  std::ranges::copy(bytes, digest.bytes.begin());
  return digest;
}

json write_object(const ObjectRef& object) {
  json out = {{"key", object.key}, {"size", object.size}};
  if (!object.salt.empty()) out["salt"] = to_hex(object.salt);
  return out;
}

ObjectRef read_object(const json& in) {
  ObjectRef object = {in.at("key"), read_count(in.at("size")),
                      from_hex(in.value("salt", "")).value_or(Bytes())};
  require(object.key.starts_with(key_names::kObjects) && key_names::number_of(object.key) &&
              !object.key.ends_with(key_names::kChunkList),
          "an object's key is malformed");
  require(object.size != 0 && object.size <= kMaxObjectBytes, "an object's size is out of range");
  return object;
}

json write_link(const StoredLink& link) {
  json out = write_object(link.object);
  out["to"] = link.to;
  out["target"] = link.target.hex();
  if (link.base) {
    out["from"] = link.from;
    out["base"] = link.base->hex();
  }
  for (const ObjectRef& part : link.parts) out["parts"].push_back(write_object(part));
  return out;
}

/// Only the links of a tag may run backwards.
StoredLink read_any_link(const json& in) {
  StoredLink link = {.to = read_count(in.at("to")),
                     .target = read_digest(in.at("target")),
                     .object = read_object(in)};
  if (in.contains("from")) {
    link.from = read_count(in.at("from"));
    link.base = read_digest(in.at("base"));
  }
  for (const json& part : in.value("parts", json::array())) link.parts.push_back(read_object(part));
  require(link.bytes() <= kMaxObjectBytes, "a patch's size is out of range");
  return link;
}

StoredLink read_link(const json& in) {
  StoredLink link = read_any_link(in);
  require(link.from < link.to, "a patch runs backwards");
  return link;
}

json write_attachment(const Attachment& attachment) {
  json out = write_object(attachment.object);
  out["content"] = attachment.content;
  return out;
}

Attachment read_attachment(const json& in) { return {read_object(in), in.at("content")}; }

json write_retention(const RetentionPolicy& retention) {
  constexpr double kForever = 1e15;
  json out = {{"anchors", retention.anchors},
              {"grace", std::min(retention.grace.count(), kForever)}};
  if (retention.versions != kKeepAll) out["versions"] = retention.versions;
  return out;
}

RetentionPolicy read_retention(const json& in) {
  const RetentionPolicy retention = {read_count(in.value("versions", json(kKeepAll))),
                                     read_count(in.at("anchors")),
                                     Seconds(in.at("grace").get<double>())};
  require(retention.versions != 0 && retention.anchors != 0 && retention.grace >= Seconds(0),
          "its retention keeps nothing");
  return retention;
}

json write_record(const Record& record, const std::function<json(const StoredLink&)>& write) {
  json out = {{"kind", record.tag.empty() ? "version" : "tag"},
              {"stream", record.stream},
              {"writer", record.writer},
              {"previous", record.previous},
              {"step", record.version.step},
              {"time", record.version.time},
              {"codec", to_string(record.codec)},
              {"tensors", write_attachment(record.tensors)},
              {"dense_bytes", record.dense_bytes},
              {"join_bytes", record.join_bytes}};
  if (record.files) out["files"] = write_attachment(*record.files);
  if (record.headers) out["headers"] = write_attachment(*record.headers);
  if (record.untrained) out["untrained"] = write_attachment(*record.untrained);
  if (record.has_views) out["views"] = true;
  if (const json retention = write_retention(record.retention); retention != write_retention({}))
    out["retention"] = retention;
  if (record.single_writer) out["single_writer"] = true;
  if (!record.version.metadata.empty()) out["metadata"] = record.version.metadata;
  if (record.version.epoch != 0) out["epoch"] = record.version.epoch;
  if (record.tag.empty()) {
    out["weights"] = write(record.link);
    if (!record.start_from.empty()) out["start_from"] = record.start_from;
    return out;
  }
  out.update({{"tag", record.tag}, {"move", record.move}, {"sequence", record.version.sequence}});
  for (const StoredLink& link : record.route) out["route"].push_back(write(link));
  for (const StoredLink& link : record.shortcuts) out["shortcuts"].push_back(write(link));
  return out;
}

using LinkReader = std::function<StoredLink(const json&)>;

void read_commit(const json& in, Record& record) {
  const StoredLink& link = record.link = read_link(in.at("weights"));
  require(link.is_anchor() || link.from + 1 == link.to, "its patch skips versions");
  record.version = {link.to, link.target};
  if (link.is_from_start()) record.start_from = in.value("start_from", "");
}

/// A tag of format 1 is a commit whose link is an anchor of its own.
void read_tag(const json& in, const LinkReader& read, Record& record) {
  record.tag = in.at("tag");
  if (!in.contains("move")) {
    read_commit(in, record);
    record.route = {std::exchange(record.link, {})};
    return;
  }
  record.move = read_count(in.at("move"));
  for (const json& link : in.at("route")) record.route.push_back(read(link));
  for (const json& link : in.value("shortcuts", json::array()))
    record.shortcuts.push_back(read(link));
  require(!record.route.empty() && record.route.front().is_anchor(), "its route has no anchor");
  record.version = {read_count(in.at("sequence")), record.route.back().target};
  require(record.version.sequence != 0, "its version is 0");
}

Record read_record(const json& in, const LinkReader& read) {
  Record record;
  record.stream = in.at("stream");
  record.writer = in.at("writer");
  record.previous = in.at("previous");
  in.at("kind") == "tag" ? read_tag(in, read, record) : read_commit(in, record);
  require(in.at("step").is_number_integer(), "its step is not a whole number");
  record.version.step = in.at("step");
  record.version.time = in.at("time");
  if (in.contains("epoch")) record.version.epoch = read_count(in.at("epoch"));
  record.codec = parse_codec(in.at("codec").get<std::string>());
  record.tensors = read_attachment(in.at("tensors"));
  if (in.contains("files")) record.files = read_attachment(in.at("files"));
  if (in.contains("headers")) record.headers = read_attachment(in.at("headers"));
  if (in.contains("untrained")) record.untrained = read_attachment(in.at("untrained"));
  record.has_views = in.value("views", false) && record.files;
  record.dense_bytes = read_count(in.at("dense_bytes"));
  record.join_bytes = read_count(in.at("join_bytes"));
  if (in.contains("retention")) record.retention = read_retention(in.at("retention"));
  record.single_writer = in.value("single_writer", false);
  record.version.metadata = in.value("metadata", "");
  check_metadata(record.version.metadata);
  return record;
}

template <typename Read>
auto parse_as(std::string_view kind, std::string_view text, const std::string& label, Read read) {
  try {
    require(!is_nested_too_deeply(text), "it is nested too deeply");
    const json in = json::parse(text);
    require(in.at("kind").get<std::string>() == kind, "it is another kind of record");
    return read(in);
  } catch (const json::exception& error) {
    throw CorruptData(concat(label, " is malformed (JSON error ", error.id, ")"));
  } catch (const Error& error) {
    throw CorruptData(concat(label, " is malformed: ", error.what()));
  }
}

}  // namespace

bool Version::operator==(const Version& other) const {
  return sequence == other.sequence && digest == other.digest && step == other.step &&
         time == other.time;
}

std::vector<std::string> ObjectRef::keys() const {
  if (size <= key_names::kChunkBytes) return {key};
  return {key, concat(key, key_names::kChunkList)};
}

std::vector<ObjectRef> StoredLink::objects() const {
  std::vector<ObjectRef> all = {object};
  all.insert(all.end(), parts.begin(), parts.end());
  return all;
}

uint64_t StoredLink::bytes() const {
  uint64_t total = object.size;
  for (const ObjectRef& part : parts) total += part.size;
  return total;
}

std::vector<ObjectRef> Record::attachments() const {
  std::vector<ObjectRef> all = {tensors.object};
  if (files) all.push_back(files->object);
  if (headers) all.push_back(headers->object);
  if (untrained) all.push_back(untrained->object);
  return all;
}

std::vector<StoredLink> Record::links() const {
  if (route.empty()) return {link};
  std::vector<StoredLink> all = route;
  std::ranges::copy(shortcuts, std::back_inserter(all));
  return all;
}

std::vector<ObjectRef> Record::objects() const {
  std::vector<ObjectRef> all = attachments();
  for (const StoredLink& each : links()) std::ranges::copy(each.objects(), std::back_inserter(all));
  return all;
}

void check_metadata(std::string_view metadata) {
  constexpr size_t kMaxBytes = 4096;
  if (metadata.size() > kMaxBytes) {
    throw InvalidArgument(
        concat("the metadata takes ", metadata.size(), " bytes, but the limit is ", kMaxBytes));
  }
  if (!metadata.empty() &&
      (is_nested_too_deeply(metadata) || skip_bom(metadata) != metadata ||
       metadata.find('\0') != std::string_view::npos || !json::accept(metadata)))
    throw InvalidArgument("the metadata is not JSON, or is nested too deeply");
}

std::string to_json(const Record& record) { return write_record(record, write_link).dump(); }

Record parse_record(std::string_view text, const std::string& label, std::string_view kind) {
  return parse_as(kind, text, label, [](const json& in) { return read_record(in, read_any_link); });
}

/// Tags share links, so each link is written once, and a tag gives its place in the list.
std::string to_json(const TagTable& table) {
  json out = {{"kind", "moves"},        {"stream", table.stream}, {"generation", table.generation},
              {"links", json::array()}, {"tags", json::array()},  {"reserved", json::array()}};
  std::map<std::string, size_t> places;
  const auto place_of = [&](const StoredLink& link) -> json {
    const auto [place, is_new] = places.try_emplace(link.object.key, places.size());
    if (is_new) out["links"].push_back(write_link(link));
    return place->second;
  };
  for (const auto& [name, tag] : table.tags) {
    if (tag.move != 0) out["tags"].push_back(write_record(tag, place_of));
  }
  for (const auto& [number, time] : table.reserved)
    out["reserved"].push_back({{"number", number}, {"time", time}});
  return out.dump();
}

TagTable parse_tag_table(std::string_view text, const std::string& label) {
  return parse_as("moves", text, label, [](const json& in) {
    TagTable table = {in.at("stream"), read_count(in.at("generation"))};
    for (const json& entry : in.at("tags")) {
      Record tag = read_record(entry, [&](const json& place) {
        return read_any_link(in.at("links").at(read_count(place)));
      });
      require(tag.move != 0 && key_names::is_tag(concat(key_names::kTags, "/", tag.tag)),
              "a tag is malformed");
      table.tags[tag.tag] = tag;
    }
    for (const json& entry : in.at("reserved"))
      table.reserved[read_count(entry.at("number"))] = entry.at("time");
    return table;
  });
}

std::string to_json(const Catalog& catalog) {
  json out = {{"kind", "catalog"},
              {"stream", catalog.stream},
              {"generation", catalog.generation},
              {"shortcuts", json::array()},
              {"withdrawals", json::array()}};
  for (const StoredLink& link : catalog.links) out["shortcuts"].push_back(write_link(link));
  for (const auto& [oldest, time] : catalog.withdrawals)
    out["withdrawals"].push_back({{"oldest", oldest}, {"time", time}});
  if (catalog.thinned != 0) out["thinned"] = catalog.thinned;
  return out.dump();
}

Catalog parse_catalog(std::string_view text, const std::string& label) {
  return parse_as("catalog", text, label, [](const json& in) {
    Catalog catalog = {in.at("stream"), read_count(in.at("generation"))};
    for (const json& link : in.at("shortcuts")) {
      catalog.links.push_back(read_link(link));
      require(!catalog.links.back().is_from_start(), "a patch starts from no version");
    }
    for (const json& entry : in.at("withdrawals")) {
      const uint64_t oldest = read_count(entry.at("oldest"));
      require(oldest > catalog.oldest(), "its withdrawals are out of order");
      catalog.withdrawals.push_back({oldest, entry.at("time")});
    }
    if (in.contains("thinned")) catalog.thinned = read_count(in.at("thinned"));
    return catalog;
  });
}

}  // namespace weightpulse
