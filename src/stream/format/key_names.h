#pragma once

#include <cstdint>
#include <optional>
#include <string>

/// The keys of a stream in its store.
namespace weightpulse::key_names {

/// Copies of the newest commit record and catalog. They may lag behind the numbered keys.
inline constexpr const char* kHead = "head";
inline constexpr const char* kCatalogHead = "catalog";

/// Folders of immutable keys, whose names start with a number.
inline constexpr const char* kVersions = "versions";
inline constexpr const char* kCatalogs = "catalogs";
inline constexpr const char* kObjects = "objects";

/// A record for each tag, and a list of their keys that may lag.
inline constexpr const char* kTags = "tags";
inline constexpr const char* kTagList = "tag-list";
/// The objects of a tag share one number, from kFirstTagNumber up. No version gets that far.
inline constexpr uint64_t kFirstTagNumber = 900'000'000'000;
/// A folder of empty keys, each of which marks the objects of one tag number for deletion.
inline constexpr const char* kMarks = "marks";

/// Objects are hashed, encrypted, fetched and cached in chunks of this size.
inline constexpr uint64_t kChunkBytes = 4 << 20;
inline constexpr uint64_t kMaxRecordBytes = kChunkBytes;
/// Catalogs older than this many generations are deleted. Keeping several means that a writer with
/// a slightly stale catalog still finds the next generation's key taken.
inline constexpr uint64_t kKeptGenerations = 16;
/// The suffix of the key that lists an object's chunk hashes.
inline constexpr std::string_view kChunkList = ".chunks";

std::string numbered(std::string_view folder, uint64_t number);

/// The number in an immutable key of a stream; empty for any other key.
std::optional<uint64_t> number_of(std::string_view key);
bool is_tag(std::string_view key);

}  // namespace weightpulse::key_names
